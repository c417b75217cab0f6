"""Families, plans, programs and results, as plain data."""
