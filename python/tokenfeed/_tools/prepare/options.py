"""The options of `prepare`, checked before anything slow is done."""

import codecs
import os
import re
from collections.abc import Collection, Iterable, Mapping
from dataclasses import KW_ONLY, dataclass, field, replace
from fractions import Fraction
from typing import Annotated, Any, NamedTuple

from tokenfeed._base import ConfigError, check
from tokenfeed._storage.paths import as_path
from tokenfeed._storage.remote import Remote
from tokenfeed._storage.storage import LOCAL, Storage
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.proteins import GAPS
from tokenfeed._write import series

_FORMATS = ("jsonl", "json", "csv", "tsv", "fasta", "text")
_TEXT_UNITS = ("line", "paragraph", "file")
_AMOUNT = re.compile(r"(\d{1,20}(?:\.\d{1,20})?(?:e\d{1,2})?)([kmbt]?)")
_ALLOWANCES = ("dna", "lists", "promptless", "repeats", "roles", "unknown")


class Flag(NamedTuple):
    """How the command offers an option. By default the flag has the option's type and name."""

    help: str
    type: Any = None
    name: str | None = None


@dataclass
class Options:
    """These lines are the signature of both `tokenfeed.prepare` and `tokenfeed prepare`."""

    inputs: str | os.PathLike[str] | Iterable[Any]
    out: str | os.PathLike[str]
    _: KW_ONLY
    tokenizer: Annotated[
        Any, Flag("A Hugging Face name or folder, a tokenizer.json, bytes or esm2.", str)
    ]
    text_key: Annotated[str | None, Flag("The column of plain text.")] = None
    prompt_key: Annotated[str | None, Flag("The column of prompts.")] = None
    completion_key: Annotated[str | None, Flag("The column of completions.")] = None
    messages_key: Annotated[str | None, Flag("The column of chats.")] = None
    chosen_key: Annotated[str | None, Flag("The column of better replies.")] = None
    rejected_key: Annotated[str | None, Flag("The column of worse replies.")] = None
    id_key: Annotated[str | None, Flag("The column of ids to keep.")] = None
    keep: Annotated[
        str | Collection[str] | None,
        Flag("A column to store for each document, as Parquet.", list[str]),
    ] = None
    chat: Annotated[bool, Flag("Take string prompts and answers for turns of a chat.")] = False
    whole_chats: Annotated[bool, Flag("Never make several documents of one chat.")] = False
    ignore: Annotated[
        str | Collection[str] | None,
        Flag("A column, or a key of messages, to leave out.", list[str]),
    ] = None
    allow: Annotated[
        str | Collection[str] | None,
        Flag(f"What an error asks about: {', '.join(_ALLOWANCES)}.", list[str]),
    ] = None
    chat_template: Annotated[
        str | os.PathLike[str] | None,
        Flag("A Jinja file, in place of the tokenizer's template.", str),
    ] = None
    eos_token: Annotated[str | None, Flag("The token that ends plain documents.")] = None
    bos_token: Annotated[str | None, Flag("The token that starts plain documents.")] = None
    split_special: Annotated[
        bool | None,
        Flag(
            "Whether a special token that the data spells is text. Default: yes, unless the "
            "record is rendered already."
        ),
    ] = None
    gaps: Annotated[str | None, Flag("For alignments: keep or remove.")] = None
    text_unit: Annotated[str, Flag("A document in a plain text file: line, paragraph or file.")] = (
        "line"
    )
    input_format: Annotated[
        str | None, Flag(f"{', '.join(_FORMATS)}. Default: by content.", name="--from")
    ] = None
    encoding: Annotated[str | None, Flag("Of text that is not Unicode, such as cp1252.")] = None
    limit: Annotated[int | None, Flag("Read only this many records.")] = None
    max_tokens: Annotated[
        int | str | None, Flag("Stop once there are this many tokens, such as 10B or 500M.", str)
    ] = None
    format: str = "megatron"
    shard_tokens: int = series.DEFAULT_SHARD_TOKENS
    skip_bad: Annotated[bool, Flag("Skip and count bad records.")] = False
    fast: Annotated[bool, Flag("Encode plain text with a faster engine.")] = False
    workers: Annotated[int | None, Flag("Processes. Default: all cores.")] = None
    quiet: Annotated[bool, Flag("Show no progress or summary.")] = False
    storage_options: Mapping[str, Any] | None = field(default=None, repr=False)  # Not a flag.

    def __post_init__(self) -> None:
        # The dtype is not known yet, but every format holds every tokenizer's.
        self.shard_tokens = series.checked_shard_tokens(self.shard_tokens, self.format, "uint16")
        check.optional_integer("--workers", self.workers, 1, 4096)
        check.optional_integer("--limit", self.limit, 1, check.MAX_COUNT)
        self.token_limit = None if self.max_tokens is None else _amount(self.max_tokens)
        if self.encoding is not None:
            self.encoding = _codec(self.encoding)
        if self.gaps is not None:
            check.choice("--gaps", self.gaps, GAPS)
        if self.split_special is not None:
            check.flag("split_special", self.split_special)
        for name, value in vars(self).items():
            if name in ("chat", "skip_bad", "fast", "whole_chats", "quiet"):
                check.flag(name, value)
            elif name.endswith(("_key", "_token")) and not isinstance(value, str | None):
                raise ConfigError(f"{name} must be a string, not {value!r}.")
        self.keys = self._checked_keys()
        check.choice("--text-unit", self.text_unit, _TEXT_UNITS)
        if self.input_format is not None:
            check.choice("--from", self.input_format, _FORMATS)
        self.storage = Storage(Remote(self.storage_options))

    def _checked_keys(self) -> Keys:
        columns = (self.text_key, self.prompt_key, self.completion_key, self.messages_key)
        keys = Keys(*columns, self.chosen_key, self.rejected_key, self.id_key, self.chat)
        ignored, allowed = _names("--ignore", self.ignore), _names("--allow", self.allow)
        for name in allowed:
            check.choice("--allow", name, _ALLOWANCES)
        if both := ignored & keys.named:
            raise ConfigError(
                f"--ignore names {min(both)!r}, and so does another option. Drop one."
            )
        kept = tuple(sorted(_names("--keep", self.keep)))
        return replace(keys, ignored=ignored, allowed=allowed, kept=kept)

    def template_source(self) -> str | None:
        """The content of the --chat-template file."""
        if self.chat_template is None:
            return None
        if "{{" in (path := as_path("--chat-template", self.chat_template)):
            raise ConfigError("--chat-template takes the path of a file. Save the template to one.")
        if path.endswith(".json"):  # Such as tokenizer_config.json.
            with LOCAL.json_in(path) as content:
                return str.__str__(content["chat_template"])  # Unlike str(), it refuses a list.
        try:
            return LOCAL.read(path).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError(f"{path}: the chat template is not UTF-8. Save it as that.") from None


def _amount(given: Any) -> int:
    """10B, 1.5M, 2e9 and 1_000 as whole numbers."""
    found = _AMOUNT.fullmatch(str(given).strip().lower().replace("_", ""))
    count = found and Fraction(found[1]) * 1000 ** ("", *"kmbt").index(found[2])
    if not count or count % 1 or count > check.MAX_COUNT:
        raise ConfigError(
            f"--max-tokens must be a whole number, at least 1, such as 1000000, 500M or 10B, not "
            f"{given!r}."
        )
    return int(count)


def _codec(given: Any) -> str:
    """The encoding's usual name."""
    try:
        b" ".decode(given, "replace")
        return codecs.lookup(given).name
    except (LookupError, TypeError, ValueError):
        raise ConfigError(
            f"--encoding is {given!r}, which Python doesn't know as an encoding of text. Excel "
            "saves Western languages as cp1252; others are latin-1, shift_jis and gbk."
        ) from None


def _names(flag: str, given: Any) -> frozenset[str]:
    names = [given] if isinstance(given, str) else () if given is None else given
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{flag} takes a name, or a list of names, not {given!r}.")
    return frozenset(names)
