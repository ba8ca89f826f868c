"""States with padded segments, or from within a balanced update, resume to the same batches.

In order 2 such an update also depends on which rank has which lanes. A release that changes that
must still finish the saved update as it began.
"""

import json

import pytest

from contract.test_golden import DOCUMENTS
from support import shards
from support.helpers import loaded, rows_of, take
from tokenfeed import Corpus, Loader

STATES = shards.FIXTURES / "states_of_long_context.json"


def loader_of(tmp_path, options):
    corpus = Corpus(shards.megatron(tmp_path / "stored", DOCUMENTS * 30))
    usual = dict(seq_len=8, batch_size=2, shuffle=True, seed=7, rank=1, world_size=2)
    return Loader(corpus, fields="input_ids", **usual | options)


@pytest.mark.parametrize("saved", json.loads(STATES.read_text()), ids=lambda s: str(s["options"]))
def test_the_next_rows(tmp_path, saved):
    loader = loaded(loader_of(tmp_path, saved["options"]), saved["state"])
    assert rows_of(take(loader, 3)) == saved["rows"]
