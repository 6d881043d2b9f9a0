"""Scripts that reproduce the figures in the docs. Run them from the root of a checkout."""
