"""The order of a loader's rows, its position in them, and the saved state. No torch here."""
