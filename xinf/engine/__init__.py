"""Continuous batching as integer bookkeeping. Nothing here imports torch."""
