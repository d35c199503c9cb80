"""Each API that xinf speaks: its body becomes a `GenerationRequest`, and deltas its reply."""
