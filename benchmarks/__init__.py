"""The benchmarks. `make bench` runs them, and `registry.py` lists them."""

import sys
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
SAMPLES = ROOT.parent / "shared" / "data"  # Real data, which is optional.

sys.path.append(str(ROOT / "tests"))  # For the helpers in tests/support.
