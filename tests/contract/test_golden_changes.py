"""States of runs that have changed keep resuming to the same batches, with the same past."""

import json

import pytest

from contract.test_golden import DOCUMENTS
from support import shards
from support.helpers import loaded, rows_of
from tokenfeed import Blend, Corpus, Loader

STATES = shards.FIXTURES / "states_of_changes.json"


def loaders_of_the_fixture(tmp_path):
    tokens = [token for document in DOCUMENTS * 30 for token in document]
    scanned = Corpus(shards.llmc(tmp_path / "scanned.bin", tokens), eos_id=2)
    stored = Corpus(shards.megatron(tmp_path / "stored", DOCUMENTS * 5))
    weighted = Blend({"scanned": (scanned, 0.7), "stored": (stored, 0.3)})
    finite = Blend({"scanned": scanned, "stored": stored})
    options = dict(seq_len=8, batch_size=4, shuffle=True, seed=7, fields="input_ids")
    return {
        f"{name}, {packing}": Loader(data, packing=packing, **options)
        for name, data in dict(corpus=scanned, weighted=weighted, finite=finite).items()
        for packing in ("best_fit", "dense")
    }


def seen_by(loader):
    """The batches from 3 before the position to 3 after it, and each source's rows so far."""
    steps = range(loader.step - 3, loader.step + 3)
    batches = [sorted(rows_of([loader.batch_at(step)])) for step in steps]
    return {"batches": batches, "rows": {k: v["rows"] for k, v in loader.progress().items()}}


@pytest.mark.parametrize("name", json.loads(STATES.read_text()))
def test_a_state_after_changes(tmp_path, name):
    """Each run had an epoch or new weights behind it, and then batches of 2, 3 and 4 rows."""
    saved, loader = json.loads(STATES.read_text())[name], loaders_of_the_fixture(tmp_path)[name]
    assert seen_by(loaded(loader, saved.pop("state"))) == saved
