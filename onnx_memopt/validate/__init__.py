"""Checks of a result: numerics, measured peak and time, and the plan."""
