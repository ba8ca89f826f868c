"""The Python fuzzers' targets on their seeds, and on seeded mutations of those."""

import random
import re

import pytest

from support import fuzz_texts
from support.fuzz_targets import TARGETS
from tokenfeed import ShardError, StateError, TokenfeedError

ODD_VALUES = [
    b"-1",
    b"1e99",
    b"18446744073709551615",
    b"4611686018427387904",
    b"null",
    b"[]",
    b'"x"',
    b"true",
]

MARKS = [*(bytes([byte]) for byte in b'"\\{}[],\r\n \xff'), b"\\ud83d", b"\\u", "\ufeff".encode()]


@pytest.mark.parametrize(("name", "most"), [("states", 18), ("companions", 40), ("metadata", 6)])
def test_any_number_may_be_anything(tmp_path, name, most):
    target, chance, refused = TARGETS[name](tmp_path), random.Random(0), 0
    for kind, original in enumerate(target.originals):
        target.run(kind, original)
        places = list(re.finditer(rb"(?<=[ \[,\n|])\d+", original))
        for place in chance.sample(places, min(len(places), most)):
            for value in ODD_VALUES:
                try:
                    target.run(kind, original[: place.start()] + value + original[place.end() :])
                except (TokenfeedError, UserWarning):
                    refused += 1
    assert refused > 100


@pytest.mark.parametrize("name", fuzz_texts.TARGETS)
def test_text_is_cut_as_the_model_cuts_it_with_a_mark_anywhere(tmp_path, name):
    target, chance = fuzz_texts.TARGETS[name](tmp_path), random.Random(0)
    for kind, original in enumerate(target.originals):
        target.run(kind, original)
        for mark in MARKS:
            at = chance.randrange(len(original))
            target.run(kind, original[:at] + mark + original[at:])


def test_the_seeds_of_inputs_are_good_records(tmp_path):
    target = TARGETS["inputs"](tmp_path)
    for kind, original in enumerate(target.originals):
        encoded = target.run(kind, original)
        assert (len(encoded.documents), encoded.bad, encoded.error) == (1, {}, None)


@pytest.mark.parametrize("key", [b'"record": ', b'"bad": '])
def test_a_journal_with_a_count_that_is_none_is_refused(tmp_path, key):
    target = TARGETS["journals"](tmp_path)
    with pytest.raises(ShardError, match=r"task-00000\.json: the file is damaged"):
        target.run(0, re.sub(key + rb"\d+", key + b"null", target.originals[0]))


@pytest.mark.parametrize(
    ("kind", "old", "new"),
    [
        (2, b"%d" % 2**48, b"1"),  # A finite loader's next epoch would start before its weights.
        (0, b'"anchor": [0, 0', b'"anchor": [0, %d' % 2**62),
        (9, b"[6, 20, 2, 2, 2]", b"[6, 20, 2, 2, %d]" % 2**62),  # More ranks than rows.
    ],
)
def test_a_state_that_contradicts_itself_is_refused(tmp_path, kind, old, new):
    target = TARGETS["states"](tmp_path)
    with pytest.raises(StateError, match="damaged"):
        target.run(kind, target.originals[kind].replace(old, new))


def test_a_manifests_id_that_is_an_empty_list_is_refused(tmp_path):
    target = TARGETS["metadata"](tmp_path)
    with pytest.raises(ShardError, match="damaged"):
        target.run(2, re.sub(rb'(?<="eos_id": )\d+', b"[]", target.originals[2]))


@pytest.mark.parametrize("dtype", ["uint,,16", "(,)u2", "01u2", "u2,u2"])
@pytest.mark.parametrize(("kind", "old"), [(0, rb'(?<="dtype": ")\w+'), (4, rb"\|b1")])
def test_a_dtype_that_numpy_would_parse_as_python_is_refused(tmp_path, kind, old, dtype):
    target = TARGETS["companions"](tmp_path)
    with pytest.raises(ShardError, match=target.paths[kind].name):
        target.run(kind, re.sub(old, dtype.encode(), target.originals[kind]))


@pytest.mark.parametrize(("old", "new"), [(b"), }", b"   ("), (b"'descr'", b"['des']")])
def test_a_masks_header_need_not_be_python(tmp_path, old, new):
    target = TARGETS["companions"](tmp_path)
    with pytest.raises(ShardError, match="not a label mask"):
        target.run(4, target.originals[4].replace(old, new))
