"""The executor that carries out a plan."""
