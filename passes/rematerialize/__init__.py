"""Rematerialisation."""
