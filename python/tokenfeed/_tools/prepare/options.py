"""The options of `prepare`, checked before anything slow is done."""

from collections.abc import Collection
from dataclasses import dataclass, fields, replace
from typing import Any

from tokenfeed._base import ConfigError, check
from tokenfeed._storage.paths import as_path
from tokenfeed._storage.storage import LOCAL
from tokenfeed._tools.prepare.inputs import Reading
from tokenfeed._tools.prepare.keys import Keys
from tokenfeed._tools.prepare.proteins import GAPS
from tokenfeed._write import series

ALLOWANCES = ("dna", "lists", "promptless", "repeats", "roles", "unknown")


@dataclass(frozen=True)
class Options:
    """Each field is the flag of that name, but `input_format` is --from."""

    tokenizer: Any
    text_key: str | None
    prompt_key: str | None
    completion_key: str | None
    messages_key: str | None
    chosen_key: str | None
    rejected_key: str | None
    id_key: str | None
    chat: bool
    chat_template: Any
    eos_token: str | None
    split_special: bool | None
    gaps: str | None
    text_unit: str
    input_format: str | None
    limit: int | None
    format: str
    shard_tokens: int
    skip_bad: bool
    fast: bool
    workers: int | None
    whole_chats: bool
    ignore: Any
    allow: Any
    quiet: bool

    @staticmethod
    def among(arguments: dict[str, Any]) -> "Options":
        """The options among a function's `arguments`."""
        return Options(**{field.name: arguments[field.name] for field in fields(Options)})

    def __post_init__(self) -> None:
        series.checked_shard_tokens(self.shard_tokens, self.format, "uint16")
        check.optional_integer("--workers", self.workers, 1, 4096)
        check.optional_integer("--limit", self.limit, 1, check.MAX_COUNT)
        if self.gaps is not None:
            check.choice("--gaps", self.gaps, GAPS)
        if self.split_special is not None:
            check.flag("split_special", self.split_special)
        for name, value in vars(self).items():
            if name in ("chat", "skip_bad", "fast", "whole_chats", "quiet"):
                check.flag(name, value)
            elif name.endswith(("_key", "_token")) and not isinstance(value, str | None):
                raise ConfigError(f"{name} must be a string, not {value!r}.")

    def reading(self) -> Reading:
        columns = (self.text_key, self.prompt_key, self.completion_key, self.messages_key)
        keys = Keys(*columns, self.chosen_key, self.rejected_key, self.id_key, self.chat)
        ignored, allowed = _names("--ignore", self.ignore), _names("--allow", self.allow)
        for name in allowed:
            check.choice("--allow", name, ALLOWANCES)
        if both := ignored & keys.named:
            raise ConfigError(
                f"--ignore names {min(both)!r}, and so does another option. Drop one."
            )
        return Reading(
            replace(keys, ignored=ignored, allowed=allowed), self.input_format, self.text_unit
        )

    def template_source(self) -> str | None:
        """The content of the --chat-template file."""
        if self.chat_template is None:
            return None
        if "{{" in (path := as_path("--chat-template", self.chat_template)):
            raise ConfigError("--chat-template takes the path of a file. Save the template to one.")
        if path.endswith(".json"):  # Such as tokenizer_config.json.
            with LOCAL.json_in(path) as content:
                return str.__str__(content["chat_template"])
        try:
            return LOCAL.read(path).decode("utf-8-sig")
        except UnicodeDecodeError:
            raise ConfigError(f"{path}: the chat template is not UTF-8. Save it as that.") from None


def _names(flag: str, given: Any) -> frozenset[str]:
    names = [given] if isinstance(given, str) else given or ()
    if not isinstance(names, Collection) or not all(isinstance(name, str) for name in names):
        raise ConfigError(f"{flag} takes a name, or a list of names, not {given!r}.")
    return frozenset(names)
