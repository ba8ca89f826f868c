"""A loader's arguments, and the rules on which of them go together. No torch here."""

from tokenfeed._settings.settings import BLOCKS, NO_DATA, Device, Settings

__all__ = ["BLOCKS", "NO_DATA", "Device", "Settings"]
