"""Shrinking recurrent state."""
