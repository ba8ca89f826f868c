"""All that needs torch: pinned memory, devices, ranks and DataLoaders."""

from tokenfeed._torch.dataloader import ShardedDataLoader
from tokenfeed._torch.delivery import Delivery, Device
from tokenfeed._torch.ranks import Ranks, checked_ranks

__all__ = ["Delivery", "Device", "Ranks", "ShardedDataLoader", "checked_ranks"]
