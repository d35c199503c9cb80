"""Families that the defaults do not suit. Each file is found by its decorator."""
