"""Which files are shards, and which other files belong to each. Start at registry.py."""
