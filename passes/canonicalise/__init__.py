"""Restatements: equal forms of a few nodes, which can be cut or are faster in a loop."""
