"""Targets for the parsers that cut text into records. Each asserts what a plain model gives.

Their limits are shrunk, so that a short input has long records, and is read in many steps.
"""

import contextlib
import io
import json
import re
from unittest import mock

from support.fuzz_targets import Target
from tokenfeed._tools.prepare import json_values, lines, long_texts, records, syntax
from tokenfeed._tools.prepare.keys import Keys

MOST = 200
STEPS = {json_values: 64, long_texts: 4, syntax: 16}
STAND_IN = 120  # The most characters that take a long string's place.
BAD, TOO_LONG = object(), object()
LONG = 'a "é" \\ud83d 🎉\t語 ' * 14
VALUES = [{"a": [1, {"]": '"}'}], "text": LONG, "z": None}, {"text": "short"}, LONG]
_DECODE = json.JSONDecoder().raw_decode


class TextTarget(Target):
    def __init__(self, folder):
        """It needs no files."""

    def run(self, kind, content):
        with contextlib.ExitStack() as stack:
            for module in (json_values, lines, long_texts, records, syntax):
                stack.enter_context(mock.patch.object(module, "MAX_CHARACTERS", MOST))
            for module, step in STEPS.items():
                stack.enter_context(mock.patch.object(module, "STEP", step))
            self.check(kind, content)


def decoded(content):
    return content.decode(errors="surrogateescape")


def canonical(value):
    """As a string that is equal for equal values, even NaN. Half of a character is U+FFFD."""
    return re.sub("[\ud800-\udfff]", "\ufffd", json.dumps(value, ensure_ascii=False))


def parsed(text):
    try:
        return canonical(json.loads(text))
    except (RecursionError, ValueError):
        return BAD


def value_of(record):
    """What the record means, with its long text put back."""
    if record.is_bad:
        return TOO_LONG if "longer than" in str(record.value) else BAD
    text = decoded(record.value) if isinstance(record.value, bytes) else record.value
    long = record.long and b"".join(record.long.parts).decode()
    if record.form == "text":
        return long or text
    return parsed(
        text.replace(json.dumps(record.long.stand_in), json.dumps(long)) if long else text
    )


def may_be_too_long(source):
    """Only one long string can be taken out of a record."""
    longest = max(map(len, re.findall(r'"(?:[^"\\]|\\.)*"', source)), default=0)
    return len(source) - longest + STAND_IN > MOST and len(source) > MOST // 2


def agrees(record, source, expected):
    """Bytes that aren't UTF-8 are refused at once in a long text, and later in a short one."""
    found = value_of(record)
    if found is TOO_LONG:
        return expected is BAD or may_be_too_long(source)
    return found == expected or (found is BAD and re.search("[\ud800-\udfff]", source))


class Scanner(TextTarget):
    """The kind chooses the size of the steps."""

    originals = tuple((json.dumps(value) + " rest").encode() for value in VALUES * 2)

    def check(self, kind, content):
        if not (text := decoded(content)).startswith(tuple('"[{')):
            return
        size = (1, 2, 3, 7, 13, 50)[kind]
        scanner = long_texts.JsonScanner(text[at : at + size] for at in range(0, len(text), size))
        try:
            record = scanner.record(1)
        except records.BadRecordError as error:
            record = records.Record(1, 0, error)
        try:
            end = _DECODE(text)[1]
        except (RecursionError, ValueError):
            assert value_of(record) in (BAD, TOO_LONG)
            return
        assert agrees(record, text[:end], parsed(text[:end]))
        assert record.is_bad or scanner.rest + "".join(scanner.steps) == text[end:]


class Lines(TextTarget):
    """An odd kind is JSON Lines. The kind also chooses the size of the blocks."""

    originals = (
        f"one\r\n\r\n{LONG}\r\ufefftwo\n \nthree".encode(),
        "\r\n\ufeff".join(json.dumps(v, ensure_ascii=False) for v in [*VALUES, [1]]).encode(),
    ) * 3

    def check(self, kind, content):
        is_json, size = kind % 2 == 1, (1, 7, 40)[kind // 2]
        blocks = (content[at : at + size] for at in range(0, len(content), size))
        pieces = list(lines.pieces(blocks, is_json=is_json))
        assert [piece.first for piece in pieces] == [0, *(piece.stop for piece in pieces[:-1])]
        found = [record for piece in pieces for record in piece.records()]
        texts = enumerate(re.split("\r\n|\r|\n", decoded(content)), 1)
        texts = {number: text.removeprefix("\ufeff") for number, text in texts}
        found = [record for record in found if texts[record.line].strip()]
        assert [record.line for record in found] == [n for n, text in texts.items() if text.strip()]
        for record in found:
            text = texts[record.line]
            assert agrees(record, text, parsed(text) if is_json else text)


class JsonValues(TextTarget):
    originals = tuple(
        json.dumps(value, indent=1).encode()
        for value in (VALUES, {"n": 1, "data": VALUES[:2]}, [{"role": "user", "content": "a"}])
    )

    def check(self, kind, content):
        text = content.decode(errors="ignore")
        if re.search(r"[\d.eE+-]{12}", text):  # A number is taken to be far shorter than a step.
            return
        try:
            found = list(json_values.records(io.StringIO(text), Keys()))
        except syntax.LostTrackError as error:
            cause = str(error.args[1])
            is_long = "longer than" in cause and may_be_too_long(text)
            assert parsed(text) is BAD or "second list" in cause or is_long
            return
        if parsed(text) is BAD:  # It may be several values in a row.
            return
        whole = json.loads(text)
        readings = [[whole], whole] if isinstance(whole, list) else [[whole]]
        if isinstance(whole, dict):
            if len(json.loads(text, object_pairs_hook=list)) > len(whole):  # A key comes twice.
                return
            readings += [value for value in whole.values() if value and isinstance(value, list)]
        assert list(map(value_of, found)) in [list(map(canonical, each)) for each in readings]


class Paragraphs(TextTarget):
    """The second kind takes the whole text for one record."""

    originals = (f"\n\none\ntwo\n \n\ufeff{LONG}\nthree\n\n\nfour\n".encode(),) * 2

    def check(self, kind, content):
        text = content.decode(errors="ignore")
        if kind:
            [record] = syntax.whole(io.StringIO(text))
            assert value_of(record) == text.strip("\n")
        elif not re.search(rf"[\s\ufeff]{{{MOST}}}", text):  # So much space counts as a blank line.
            own = (line.removeprefix("\ufeff") for line in text.split("\n"))
            blocks = "\n".join(line if line.strip() else "" for line in own).strip("\n")
            expected = re.split("\n\n+", blocks) if blocks else []
            assert list(map(value_of, syntax.paragraphs(io.StringIO(text)))) == expected


TARGETS = {"scanner": Scanner, "lines": Lines, "json": JsonValues, "paragraphs": Paragraphs}
