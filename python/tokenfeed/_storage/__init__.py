"""Paths and files, with no knowledge of what they hold. Start at storage.py."""
