"""All that needs torch: pinned memory, devices, ranks and DataLoaders."""

from tokenfeed._torch.dataloader import ShardedDataLoader
from tokenfeed._torch.delivery import Delivery
from tokenfeed._torch.ranks import Ranks

__all__ = ["Delivery", "Ranks", "ShardedDataLoader"]
