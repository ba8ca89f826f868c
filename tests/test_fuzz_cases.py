"""The Python fuzzers' targets on their seeds, and on seeded mutations of those."""

import random
import re

import pytest

from fuzz_targets import TARGETS
from tokenfeed import TokenfeedError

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
