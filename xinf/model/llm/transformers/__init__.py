"""The built-in backend: stock transformers models under our own engine."""
