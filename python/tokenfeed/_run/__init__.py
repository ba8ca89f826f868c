"""What a batch holds, the threads that make batches ahead, and loops over them. No torch here."""

from tokenfeed._run.contents import Contents
from tokenfeed._run.feed import Feed
from tokenfeed._run.run import Batch, Filled, Run

__all__ = ["Batch", "Contents", "Feed", "Filled", "Run"]
