"""Adapters for training frameworks."""

from tokenfeed._run import frameworks as _frameworks
from tokenfeed.integrations import _accelerate, _lightning

_frameworks.FRAMEWORKS += [_accelerate.Accelerate(), _lightning.Lightning()]
