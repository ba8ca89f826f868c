"""`tokenfeed.prepare`: the command of that name, from Python."""

import itertools
import logging
import os
from collections.abc import Iterable, Mapping
from typing import Any

from tokenfeed._base import ConfigError
from tokenfeed._corpus import Corpus
from tokenfeed._tools.prepare.inputs import Source, files_in
from tokenfeed._tools.prepare.iterable import Records
from tokenfeed._tools.prepare.job import Job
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
    chat_template: str | os.PathLike[str] | None = None,
    eos_token: str | None = None,
    split_special: bool = False,
    gaps: str | None = None,
    text_unit: str = "line",
    input_format: str | None = None,
    limit: int | None = None,
    format: str = "megatron",
    shard_tokens: int = DEFAULT_SHARD_TOKENS,
    skip_bad: bool = False,
    fast: bool = False,
    workers: int | None = None,
) -> Corpus:
    """Tokenises text, chats, preference pairs or proteins into a dataset, and opens it.

    The keywords are the flags of `tokenfeed prepare`; `input_format` is --from. The summary goes
    to the logger "tokenfeed", at the level INFO.

    Args:
        inputs: A file, folder or glob, or a list of these. Or any iterable of records, such as a
            list of dicts, a generator or a Hugging Face dataset.
        out: The dataset's folder. If the same files and options made it already, it is only opened.
        tokenizer: A Hugging Face name, folder or tokenizer object; "bytes"; or "esm2".
    """
    options = Options.among(locals())
    # A training script may call this on one rank or on all. So the work is never shared among
    # tasks: one caller does it, and any others wait.
    with Job(_sources(inputs, out, options), out, options, task=None) as job:
        job.run()
    for label, text in job.facts().items():
        logging.getLogger("tokenfeed").info("prepare: %s: %s", label, text)
    return Corpus(out)


def _sources(inputs: Any, out: Any, options: Options) -> list[Source]:
    if isinstance(inputs, str | os.PathLike):
        return files_in([inputs], out, options.reading())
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
    items = itertools.chain(first, rest)
    if first and isinstance(first[0], str | os.PathLike):
        # Strings in a list are paths. From elsewhere, such as a dataset's column, they are texts.
        is_listed = type(inputs) in (list, tuple)
        if is_listed or not isinstance(first[0], str) or os.path.isfile(first[0]):
            return files_in(list(items), out, options.reading())
    return [Records(inputs, items, options.reading().keys)]
