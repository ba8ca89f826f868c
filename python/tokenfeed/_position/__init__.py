"""Where a loader is in its stream of rows: its moves, its progress and its saved state."""
