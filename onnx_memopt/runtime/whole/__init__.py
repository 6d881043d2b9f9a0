"""The way to run a model that cannot be cut into segments."""
