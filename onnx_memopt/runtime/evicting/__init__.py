"""The way to run under a budget: tensors are dropped, and computed again."""
