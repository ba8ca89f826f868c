"""With the real megatron-core: the recipe, and many more cases of compat.megatron."""

import pytest

from compat.test_megatron_core import compare_random_case
from support.helpers import torchrun
from support.shards import ROOT


@pytest.mark.parametrize("seed", range(260))
def test_random_configurations(tmp_path, seed):
    try:
        compare_random_case(seed, tmp_path)
    except IndexError as error:
        if "oversamples" not in str(error):
            raise
        pytest.skip("megatron-core itself refuses this blend")


def test_the_external_loader(tmp_path):
    done = torchrun(ROOT / "tests" / "support" / "megatron_runs.py", tmp_path)
    assert (done.returncode, done.stdout.count("checked")) == (0, 2), done.stderr
