"""Puts messages into the order and the turns in which a model meets them."""

import itertools
from collections.abc import Iterable
from dataclasses import replace

from tokenfeed._tools.prepare.chat.messages import Call, Message
from tokenfeed._tools.prepare.records import BadRecordError


def joined(messages: Iterable[Message]) -> list[Message]:
    """Makes one message of a turn that is stored as several, such as reasoning and two calls."""
    turns: list[Message] = []
    for message in messages:
        if turns and _goes_on(turns[-1], message):
            turns[-1] = _as_one(turns[-1], message)
        else:
            turns.append(message)
    return turns


def _goes_on(first: Message, second: Message) -> bool:
    """A turn doesn't end after reasoning, or before a call. Two answers are two turns."""
    if not first.role == second.role == "assistant":
        return False
    return first.is_blank or bool(second.calls)


def _as_one(first: Message, second: Message) -> Message:
    if first.weight != second.weight and (first.thought or not first.is_blank):
        raise BadRecordError(
            "the messages of one of the assistant's turns have different weights; give them one"
        )
    answers = [message.thought_and_answer[1] for message in (first, second)]
    if second.thought or (first.reasoning and second.thought_and_answer[0]):
        reasoning = "\n\n".join(filter(None, (first.thought, second.thought)))
        text = "\n\n".join(filter(str.strip, answers)).lstrip()
    else:
        reasoning = first.reasoning
        text = first.text + "\n\n" * all(map(str.strip, answers)) + second.text
    name = (first if first.thought else second).reasoning_name
    changes = {"calls": first.calls + second.calls, "extras": first.extras | second.extras}
    return replace(second, text=text, reasoning=reasoning, reasoning_name=name, **changes)  # type: ignore[arg-type]


def with_results_in_order(messages: list[Message], *, shows_ids: bool) -> list[Message]:
    """Sorts the results that follow a turn as its calls are, by their ids or else their names.

    Unless the template `shows_ids`, only its place tells a model which call a result answers.
    """
    ordered: list[Message] = []
    known_ids = [call.extras.get("id") for message in messages for call in message.calls]
    for is_result, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if is_result and ordered and (calls := ordered[-1].calls):
            places = _places(calls, run, known_ids)
            if not shows_ids and sorted(places) != list(range(len(run))):
                raise BadRecordError(
                    f"the results from message {len(ordered) + 1} on don't answer the calls before "
                    "them one by one, and the chat template doesn't show which is whose"
                )
            run = [run[i] for i in sorted(range(len(run)), key=places.__getitem__)]
        ordered += run
    return ordered


def _places(calls: tuple[Call, ...], results: list[Message], known_ids: list[object]) -> list[int]:
    """For each result, the index of its call. It is past all others if that call isn't here."""
    places: dict[int, int] = {}

    def match(key: str, of_calls: list[object]) -> None:
        for i, result in enumerate(results):
            value = result.extras.get(key)
            value = value.removeprefix("functions.") if isinstance(value, str) else value
            free = (
                k for k, own in enumerate(of_calls) if own == value and k not in places.values()
            )
            if i not in places and value is not None and (found := next(free, None)) is not None:
                places[i] = found

    ids = [call.extras.get("id") for call in calls]
    match("tool_call_id", [i.removeprefix("functions.") if isinstance(i, str) else i for i in ids])
    for i, result in enumerate(results):
        id = result.extras.get("tool_call_id")
        # With a single call, an id that fits nothing is only untidy.
        if id and id not in ids and (id in known_ids or (len(calls) > 1 and all(ids))):
            places[i] = len(calls) + len(results) + i
    match("name", [call.name for call in calls])
    rest = (k for k in itertools.count() if k not in places.values())
    return [places[i] if i in places else next(rest) for i in range(len(results))]
