"""`tokenfeed.prepare`: the command of that name, from Python."""

import itertools
import os
import re
from collections.abc import Mapping
from typing import Any

from tokenfeed._base import ConfigError
from tokenfeed._base.signatures import with_signature_of
from tokenfeed._corpus import Corpus
from tokenfeed._formats.trees import Found, find_data
from tokenfeed._tools.prepare.inputs import Source
from tokenfeed._tools.prepare.iterable import Records
from tokenfeed._tools.prepare.options import Options

_NAMES_DATA = re.compile(r"(s3|gs|az|hf)://\S+")


@with_signature_of(Options)
def prepare(inputs: Any, out: Any, **keywords: Any) -> Corpus:
    """Tokenises text, chats, preference pairs or proteins into a dataset, and opens it.

    The keywords are the flags of `tokenfeed prepare`; `input_format` is --from. Progress and the
    summary go to standard error, unless `quiet`.

    Args:
        inputs: A file, folder or glob, or a list of these; each may be a URL. Or any iterable of
            records, such as a list of dicts, a generator or a Hugging Face dataset.
        out: The dataset's folder. If the same files and options made it already, it is only opened.
        tokenizer: A Hugging Face name or folder; a tokenizer.json; "bytes"; "esm2"; or an object of
            transformers, tokenizers or tiktoken.
        storage_options: For URLs, as for `Corpus`.
    """
    options = Options(inputs, out, **keywords)
    from tokenfeed._tools.prepare import reporting  # Here, so that loading batches needs no rich.

    # A training script may call this on one rank or on all. So the work is never shared among
    # tasks: one caller does it, and any others wait.
    reporting.run(_found(inputs, options), options, task=None)
    return Corpus(out)


def _found(inputs: Any, options: Options) -> Found | Source:
    if isinstance(inputs, str | os.PathLike):
        return find_data(options.storage, "inputs", inputs)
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
        return find_data(options.storage, "inputs", [*first, *rest])
    if is_text and _is_a_path(first[0]):
        first += itertools.islice(rest, 1)
        if _is_a_path(first[-1]):
            raise ConfigError(
                f"inputs gives strings such as {first[0]!r}, which name files but would be taken "
                "for texts. Pass paths as a list; or give each text as {'text': ...}."
            )
    return Records(inputs, itertools.chain(first, rest), options)


def _is_a_path(text: Any) -> bool:
    return (
        isinstance(text, str)
        and ("/" in text or "." in text)
        and (os.path.isfile(text) or _NAMES_DATA.fullmatch(text) is not None)
    )
