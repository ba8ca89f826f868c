"""Writes datasets."""
