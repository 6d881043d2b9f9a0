"""Factor rules."""
