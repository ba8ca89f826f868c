"""Shards as one stream of tokens, and blends of such streams."""

from tokenfeed._corpus.blend import LONE_SOURCE, Blend, Source, sources_of
from tokenfeed._corpus.corpus import Corpus, Shard, TolerantCorpus

__all__ = ["LONE_SOURCE", "Blend", "Corpus", "Shard", "Source", "TolerantCorpus", "sources_of"]
