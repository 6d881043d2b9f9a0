"""The order of the passes, validation and roll-back."""
