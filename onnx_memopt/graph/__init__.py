"""Building, reading and editing graphs."""
