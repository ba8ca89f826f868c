"""What a batch holds, and the threads that make batches ahead. No torch here."""

from tokenfeed._batches.feed import Feed
from tokenfeed._batches.fields import TRANSFORMERS, Contents, contents_for
from tokenfeed._batches.run import Batch, Filled, Run

__all__ = ["TRANSFORMERS", "Batch", "Contents", "Feed", "Filled", "Run", "contents_for"]
