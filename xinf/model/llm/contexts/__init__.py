"""KV contexts: sequences that a caller keeps in the engine, and drives one operation at a time."""
