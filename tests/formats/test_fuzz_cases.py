"""The Python fuzzers' targets on their seeds, and on seeded mutations of those."""

import random
import re

import pytest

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


@pytest.mark.parametrize("name", TARGETS)
def test_any_number_may_be_anything(tmp_path, name):
    target, chance, refused = TARGETS[name](tmp_path), random.Random(0), 0
    for kind, original in enumerate(target.originals):
        target.run(kind, original)
        places = list(re.finditer(rb"(?<=[ \[,\n|])\d+", original))
        for place in chance.sample(places, min(len(places), 40)):
            for value in ODD_VALUES:
                try:
                    target.run(kind, original[: place.start()] + value + original[place.end() :])
                except (TokenfeedError, UserWarning):
                    refused += 1
    assert refused > 100


def test_a_finite_loaders_state_with_another_weight_is_refused(tmp_path):
    """Its next epoch would start before the weights did."""
    target = TARGETS["states"](tmp_path)
    with pytest.raises(StateError, match="damaged"):
        target.run(2, target.originals[2].replace(b"%d" % 2**48, b"1"))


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
