"""Ordering and placement on plain integers."""
