"""Every kind of tokenizer, behind one interface."""

from tokenfeed._tools.tokenizers.coverage import Coverage
from tokenfeed._tools.tokenizers.interface import Lengths, Span, Tokenizer, any_of
from tokenfeed._tools.tokenizers.loading import load

__all__ = ["Coverage", "Lengths", "Span", "Tokenizer", "any_of", "load"]
