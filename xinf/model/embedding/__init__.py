"""Texts to vectors, and the batching that rerankers share."""
