"""Every kind of tokenizer, behind one interface."""

from tokenfeed._tools.tokenizers.coverage import Coverage
from tokenfeed._tools.tokenizers.interface import Span, Tokenizer, any_of
from tokenfeed._tools.tokenizers.loading import load

__all__ = ["Coverage", "Span", "Tokenizer", "any_of", "load"]
