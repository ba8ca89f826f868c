"""`tokenfeed.prepare`: the command of that name, from Python."""

import itertools
import os
from collections.abc import Collection, Iterable, Mapping
from typing import Any

from tokenfeed._base import ConfigError
from tokenfeed._corpus import Corpus
from tokenfeed._formats.trees import Found, find_data
from tokenfeed._storage.storage import LOCAL
from tokenfeed._tools.prepare.inputs import Source
from tokenfeed._tools.prepare.iterable import Records
from tokenfeed._tools.prepare.options import Options
from tokenfeed._write.series import DEFAULT_SHARD_TOKENS


def prepare(
    inputs: str | os.PathLike[str] | Iterable[Any],
    out: str | os.PathLike[str],
    *,
    tokenizer: Any,
    text_key: str | None = None,
    prompt_key: str | None = None,
    completion_key: str | None = None,
    messages_key: str | None = None,
    chosen_key: str | None = None,
    rejected_key: str | None = None,
    id_key: str | None = None,
    chat: bool = False,
    whole_chats: bool = False,
    ignore: str | Collection[str] | None = None,
    allow: str | Collection[str] | None = None,
    chat_template: str | os.PathLike[str] | None = None,
    eos_token: str | None = None,
    split_special: bool | None = None,
    gaps: str | None = None,
    text_unit: str = "line",
    input_format: str | None = None,
    limit: int | None = None,
    format: str = "megatron",
    shard_tokens: int = DEFAULT_SHARD_TOKENS,
    skip_bad: bool = False,
    fast: bool = False,
    workers: int | None = None,
    quiet: bool = False,
) -> Corpus:
    """Tokenises text, chats, preference pairs or proteins into a dataset, and opens it.

    The keywords are the flags of `tokenfeed prepare`; `input_format` is --from. Progress and the
    summary go to standard error, unless `quiet`.

    Args:
        inputs: A file, folder or glob, or a list of these. Or any iterable of records, such as a
            list of dicts, a generator or a Hugging Face dataset.
        out: The dataset's folder. If the same files and options made it already, it is only opened.
        tokenizer: A Hugging Face name, folder or tokenizer object; "bytes"; or "esm2".
    """
    options = Options.among(locals())
    from tokenfeed._tools.prepare import reporting  # Here, so that loading batches needs no rich.

    # A training script may call this on one rank or on all. So the work is never shared among
    # tasks: one caller does it, and any others wait.
    reporting.run(_found(inputs, options), out, options, task=None)
    return Corpus(out)


def _found(inputs: Any, options: Options) -> Found | Source:
    if isinstance(inputs, str | os.PathLike):
        return find_data(LOCAL, "inputs", inputs)
    # Going through a dict of splits, or a DataFrame, would give the names of its parts.
    if isinstance(inputs, Mapping | bytes) or hasattr(inputs, "columns"):
        raise ConfigError(
            f"inputs is a {type(inputs).__name__}, not paths or records. Pass one split of a "
            "DatasetDict, or a DataFrame's to_dict('records')."
        )
    try:
        rest = iter(inputs)
    except TypeError:
        raise ConfigError(f"inputs must be paths or records, not {inputs!r}.") from None
    first = list(itertools.islice(rest, 1))
    # Strings in a list are paths. From elsewhere, such as a dataset's column, they are texts.
    is_text = bool(first) and isinstance(first[0], str)
    if first and (isinstance(first[0], os.PathLike) or (is_text and type(inputs) in (list, tuple))):
        return find_data(LOCAL, "inputs", [*first, *rest])
    if is_text and _is_a_path(first[0]):
        first += itertools.islice(rest, 1)
        if len(first) == 2 and _is_a_path(first[1]):
            raise ConfigError(
                f"inputs gives strings such as {first[0]!r}, which name files but would be taken "
                "for texts. Pass paths as a list; or give each text as {'text': ...}."
            )
    return Records(inputs, itertools.chain(first, rest), options.reading().keys)


def _is_a_path(text: Any) -> bool:
    return isinstance(text, str) and "/" in text and os.path.isfile(text)
