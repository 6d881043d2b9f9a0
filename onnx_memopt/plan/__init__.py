"""The memory plan: its records and their stored form."""
