"""Puts messages into the order and the turns in which a model meets them."""

import itertools
from dataclasses import replace
from typing import Any

from tokenfeed._tools.prepare.chat.messages import Call, Message
from tokenfeed._tools.prepare.records import BadRecordError


def joined(messages: list[Message]) -> list[Message]:
    """Makes one message of a turn that is stored as several, such as reasoning and two calls."""
    turns: list[Message] = []
    for i, message in enumerate(messages):
        if turns and turns[-1].role == message.role == "assistant":
            after = next((m.role for m in messages[i:] if m.role != "assistant"), None)
            if _goes_on(turns[-1], message, results_follow=after == "tool"):
                message = _as_one(turns.pop(), message)
        turns.append(message)
    return turns


def _goes_on(first: Message, second: Message, *, results_follow: bool) -> bool:
    """A turn doesn't end after reasoning, or before a call or its result. Two answers are two."""
    if second.weight and not (first.weight or first.is_blank):
        return False  # The first is only context for the second.
    is_open = first.is_blank or first.is_preamble or (first.calls and results_follow)
    return bool(is_open or second.calls)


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
    calls, extras = first.calls + second.calls, first.extras | second.extras
    return replace(
        second, text=text, reasoning=reasoning, reasoning_name=name, calls=calls, extras=extras
    )


def with_results_in_order(messages: list[Message], *, shows_ids: bool) -> list[Message]:
    """Sorts the results that follow a turn as its calls are, by their ids or else their names.

    Unless the template `shows_ids`, only its place tells a model which call a result answers.
    """
    ordered: list[Message] = []
    known_ids = [call.extras.get("id") for message in messages for call in message.calls]
    calls: list[Call] = []  # Those of the latest turn with any that have no result yet.
    for is_result, group in itertools.groupby(messages, lambda message: message.role == "tool"):
        run = list(group)
        if is_result and calls:
            places = _places(calls, run, known_ids)
            if not shows_ids and sorted(places) != list(range(len(run))):
                raise BadRecordError(
                    f"the results from message {len(ordered) + 1} on don't answer the calls before "
                    "them one by one, and the chat template doesn't show which is whose"
                )
            run = [run[i] for i in sorted(range(len(run)), key=places.__getitem__)]
            calls = [call for k, call in enumerate(calls) if k not in places]
        calls = next((list(message.calls) for message in reversed(run) if message.calls), calls)
        ordered += run
    return ordered


def _places(calls: list[Call], results: list[Message], known_ids: list[Any]) -> list[int]:
    """For each result, the index of its call. It is past all others if that call isn't here."""
    ids, names = [call.extras.get("id") for call in calls], [call.name for call in calls]
    places: dict[int, int] = {}
    for key, of_calls in (("tool_call_id", ids), ("id", ids), ("name", names)):
        for i, result in enumerate(results):
            if i in places or (value := result.extras.get(key)) in (None, ""):
                continue
            value = str(value).removeprefix("functions.") if key == "name" else value
            fitting = [k for k, own in enumerate(of_calls) if own == value]
            if free := [k for k in fitting if k not in places.values()]:
                places[i] = free[0]
                continue
            # A single call may have several results, and one whose id is only untidy.
            is_spare = len(calls) > 1 and (fitting or (key == "tool_call_id" and all(ids)))
            if is_spare or (key == "tool_call_id" and not fitting and value in known_ids):
                places[i] = len(calls) + len(results) + i
    rest = (k for k in itertools.count() if k not in places.values())
    return [places[i] if i in places else next(rest) for i in range(len(results))]
