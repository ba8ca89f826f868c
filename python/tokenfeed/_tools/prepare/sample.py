"""The one form that every record is put into: a text, or a prompt with its replies."""

from dataclasses import dataclass, field
from typing import Any

from tokenfeed._formats.names import split_named
from tokenfeed._tools.prepare.chat.template import Setting
from tokenfeed._tools.prepare.summary import Note
from tokenfeed._tools.prepare.values import Content

NO_PAIR = "no preference pair"  # The `storage` of texts and chats.


@dataclass
class Sample:
    """A text has no `replies`, a pair has two, and any other record one.

    The prompt and the replies are either all strings, to be joined, or all lists of messages.
    """

    shape: str  # In the summary's words.
    prompt: Content
    replies: tuple[Content, ...] = ()
    id: str | None = None
    setting: Setting = field(default_factory=Setting)
    logps: tuple[float, float] | None = None
    has_turns: bool = False  # Whether it has a system prompt or a history.
    has_prompt: bool = True  # False if its column for the prompt is blank.
    label: float | None = None  # Its "label", if that is not applied. NaN if that is no number.
    split: str | None = None  # What its column "split" says.
    is_mended: bool = False  # Whether U+FFFD has replaced half of a character.
    unused: tuple[str, ...] = ()
    columns: dict[str, Any] | None = None  # With --keep, all that the record has.

    @property
    def notes(self) -> tuple[Note, ...]:
        """What the summary counts it as."""
        notes: list[Note] = [("shape", self.shape), *(("unused", key) for key in self.unused)]
        if split := self.split and split_named(self.split):
            notes.append(("split", split))
        return tuple(notes)

    @property
    def storage(self) -> str:
        """How it is stored, which must be the same for all of a dataset."""
        if len(self.replies) < 2:
            return NO_PAIR
        return "a preference pair" + " with reference log-probabilities" * bool(self.logps)
