"""Scores for how well documents answer a query."""
