"""The usual way to run: every tensor between segments has an offset in one arena."""
