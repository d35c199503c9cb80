"""Language models: text in and out, above backends that see only token ids."""
