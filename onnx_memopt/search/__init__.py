"""Offers, recipes, and the choice among them."""
