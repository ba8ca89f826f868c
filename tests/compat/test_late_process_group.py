"""The drop-ins that find their own ranks may be made before init_process_group, as Loader may."""

import pytest

from support import shards
from support.helpers import rows_of
from support.megatron_model import FIVE
from tokenfeed import ConfigError
from tokenfeed._torch import ranks
from tokenfeed.compat import dolomite, higgsfield, megatron


def megatrons(prefix):
    sizes = dict(seq_len=4, batch_size=1, num_samples=(8, 0, 0))
    return megatron.build_loaders(prefix, split="1", seed=1, **sizes)[0], "tokens"


def dolomites(prefix):
    options = {"sequence_length": 4, "data_path": [prefix], "split": "1"}

    class Args:
        random_args = dolomite.RandomArgs()
        datasets = (dolomite.DatasetArgs(class_args=options),)
        training_parameters = dolomite.TrainingParameters(num_training_steps=20, micro_batch_size=1)

    return dolomite.get_megatron_gpt_dataloaders(Args(), None, 2)[0], "text"


class Characters:
    bos_token_id, eos_token_id = 1, 2

    def encode(self, text, add_special_tokens=True):
        return [1] * add_special_tokens + list(map(ord, text))


def higgsfields(_):
    items = [{"prompt": "", "completion": letter} for letter in "abcdefgh"]
    return higgsfield.LlamaLoader(items, Characters(), 3), "input_ids"


@pytest.mark.parametrize("make", [megatrons, dolomites, higgsfields])
def test_ranks_are_settled_at_the_first_use(tmp_path, monkeypatch, make):
    prefix = str(shards.megatron(tmp_path / "five", FIVE))
    early, key = make(prefix)
    next(running := iter(make(prefix)[0]))
    alone = rows_of(make(prefix)[0], key)

    monkeypatch.setattr(ranks, "_default_group", lambda: (1, 2))
    assert rows_of(early, key) == rows_of(make(prefix)[0], key) != alone
    with pytest.raises(ConfigError, match="first used as rank 0 of 1"):
        next(running)
