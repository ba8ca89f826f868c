"""compat.megatron beside the real megatron-core, on more cases than `make test` has time for."""

import pytest

from compat.test_megatron_core import compare_random_case


@pytest.mark.parametrize("seed", range(260))
def test_random_configurations(tmp_path, seed):
    try:
        compare_random_case(seed, tmp_path)
    except IndexError as error:
        if "oversamples" not in str(error):
            raise
        pytest.skip("megatron-core itself refuses this blend")
