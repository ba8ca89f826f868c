"""tokenfeed turns token files into PyTorch training batches."""

from tokenfeed._blend import Blend
from tokenfeed._corpus import Corpus
from tokenfeed._errors import ConfigError, ShardError, StateError, TokenfeedError
from tokenfeed._loader import Loader
from tokenfeed._masked_lm import MaskedLM

__all__ = [
    "Blend",
    "ConfigError",
    "Corpus",
    "Loader",
    "MaskedLM",
    "ShardError",
    "StateError",
    "TokenfeedError",
]
