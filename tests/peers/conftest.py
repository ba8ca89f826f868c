import os
import sys

import pytest

from support.shards import ROOT

sys.path.append(str(ROOT / "examples"))

os.environ.update(
    HF_HUB_DISABLE_TELEMETRY="1",
    HF_UPDATE_DOWNLOAD_COUNTS="0",
    LITDATA_DISABLE_VERSION_CHECK="1",
    DO_NOT_TRACK="1",
)


def pytest_collection_modifyitems(items):
    for item in items:
        item.add_marker(pytest.mark.filterwarnings("ignore"))  # The peers have many.
