"""The one table of columns, and of keys of messages, that change what is trained.

It follows the formats of LLaMA-Factory, ms-swift, NeMo, verl, axolotl, torchtune and harmony. A
name here is either applied or refused. Any other name is harmless.
"""

import functools
import re
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from tokenfeed._tools.prepare.records import BadRecordError

# These columns are applied.
SYSTEM = ("system", "system_prompt", "system_message")
INPUT = ("input", "context")  # What follows an Alpaca record's instruction in its prompt.
HISTORY = ("history", "chat_history", "conversation_history")
TOOLS = ("tools", "functions")
VARIABLES = ("enable_thinking", "reasoning_effort")  # They go to the chat template.
KTO_LABELS = ("label", "kto_tag", "desirable", "is_desirable")
LOGPS = [(f"{name}_chosen_logps", f"{name}_rejected_logps") for name in ("ref", "reference")]
# A list with a weight for each message, or for each of the assistant's.
TURN_MASK = re.compile(
    r"((messages?|turns?|step)_)?(loss|train|training)_(masks?|weights)"
    r"|(messages?|turns?)_(masks?|weights)"
)

# These keys of a message are applied.
REASONING_KEYS = ("reasoning_content", "thinking", "reasoning")
FACTOR_KEYS = ("weight", "loss_scale", "step_loss_mask")  # For these, 1 means "as usual".
FLAG_KEYS = ("loss_weight", "loss_mask", "loss", "train", "training", "trainable", "learn")

# These columns are refused beside a chat that ends without an answer.
ANSWERS = ("completion", "response", "output", "answer")


def number_in(value: Any) -> float | None:
    """A number or a flag, also as a CSV file spells it."""
    if isinstance(value, str):
        value = {"true": 1, "yes": 1, "false": 0, "no": 0}.get(value.strip().lower(), value)
    try:
        return float(value)
    except (OverflowError, TypeError, ValueError):
        return None


def holds_a_value(value: Any) -> bool:
    if isinstance(value, dict | list):
        return any(map(holds_a_value, value.values() if isinstance(value, dict) else value))
    if isinstance(value, str):
        return value.strip().lower() not in ("", "[]", "{}", "nan", "none", "null")
    return value is not None and value == value  # pandas gives NaN for a missing value.


def _is_content(value: Any) -> bool:
    return number_in(value) is None


def _is_set(value: Any) -> bool:
    return number_in(value) != 0


def _is_off(value: Any) -> bool:
    return number_in(value) == 0 or isinstance(value, list)


def _are_flags(value: Any) -> bool:
    numbers = set(map(number_in, value)) if isinstance(value, list) else {None}
    return numbers <= {0, 1} or -100 in numbers


def _are_turns(value: Any) -> bool:
    is_transcript = isinstance(value, str) and re.match(r"(?i)\W*(user|human|q)\W{0,2}:", value)
    return isinstance(value, list | dict) or bool(is_transcript)


class _Row(NamedTuple):
    meaning: str
    names: str  # A regular expression, for the name in snake case.
    matters: Callable[[Any], bool]  # Given a value that is not empty.


_SAYS = "says what to train on"
_REJECTED = "holds a rejected answer"
_ANSWER = r"(responses?|messages?|answers?|completions?|outputs?|repl(y|ies)|text|conversations?)"
_THOUGHT = r"(reasoning|thinking|think|thoughts?|cot|chain_of_thoughts?|scratchpad)"
_LOSS = r"(train|training|trainable|loss)"
_REFUSED = (
    _Row(
        _SAYS,
        r"(?!attention_|pii_|privacy_)(.*_)?masks?|masked|mask(ed)?_(history|prompt|input|user|turn|role|message)s?",
        lambda value: value != "User",
    ),
    _Row(
        _SAYS,
        rf"{_LOSS}_(on|detail|turn|role|indices|last|message)\w*|.*_to_train(_on)?",
        lambda _: True,
    ),
    _Row(_SAYS, r"target_(message|turn)\w*|(\w*only_last|last\w*_only)\w*", _is_set),
    _Row(_SAYS, rf"(skip|ignore|no|exclude(_from)?)_{_LOSS}|ignore", _is_set),
    _Row(
        _SAYS,
        rf"((is|has|use|use_for|should|do|compute|calculate|enable|include_in)_)?{_LOSS}|is_target",
        _is_off,
    ),
    _Row(_SAYS, r"(step_)?labels|weights", _are_flags),
    _Row(_SAYS, TURN_MASK.pattern, lambda _: True),
    _Row(
        "weighs the loss",
        r"((loss|sample|example)_)?weight|loss_(scale|multiplier)",
        lambda value: number_in(value) not in (1, None) or isinstance(value, list),
    ),
    _Row(_REJECTED, rf"({_ANSWER}_|is_)?(reject|rejected|dispreferred)|completions", _is_set),
    _Row(
        _REJECTED,
        rf"(rejected|dispreferred|non_?preferred|negative|bad|worse|losing)_{_ANSWER}",
        lambda _: True,
    ),
    _Row("holds or marks reasoning", rf"(is_)?{_THOUGHT}", _is_set),
    _Row(
        "holds reasoning",
        rf"(?!(has|needs|requires|uses?)_)(.*_)?{_THOUGHT}(_(content|text|traces?|trajector\w+|steps|process|details|blocks))?",
        _is_content,
    ),
    _Row(
        "holds images, sound or video",
        r"((input|chosen|rejected)_)?(images?|imgs?|videos?|audios?)"
        r"(_(url|path|file|bytes|data|base64|list)s?)?|pixel_values|multi_modal_data",
        _is_content,
    ),
    _Row("holds earlier turns", "|".join(HISTORY), _are_turns),
    _Row("lists tools, which only a chat can show", "tools", _is_content),
)


@functools.lru_cache(1024)
def _rows_for(name: str) -> tuple[_Row, ...]:
    snake = re.sub(r"(?<=[a-z]{2})(?=[A-Z][a-z])|[ -]", "_", name).lower()
    return tuple(row for row in _REFUSED if re.fullmatch(row.names, snake))


def is_watched(name: str) -> bool:
    """Whether the column must be read, to see if it holds a value."""
    return bool(_rows_for(name))


def is_reasoning(name: str) -> bool:
    return any("reasoning" in row.meaning for row in _rows_for(name))


def refuse_unapplied(
    values: Mapping[str, Any], subject: str = "", *, is_pair: bool = False
) -> None:
    """Raises if one of these columns or keys, which nothing has used, changes what is trained."""
    found = {
        name: row.meaning
        for name, value in values.items()
        for row in reversed(_rows_for(name))
        if holds_a_value(value)
        and row.matters(value)
        and not (is_pair and row.meaning == _REJECTED)
    }
    if found:
        what = " and ".join(f"{name!r}, which {meaning}" for name, meaning in found.items())
        flags = " ".join(f"--ignore {name}" for name in found)
        raise BadRecordError(
            f"{subject}has {what}. That can't be applied; to train without it, pass {flags}"
        )
