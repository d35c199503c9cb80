"""Families that scale queries by position, and take that position from the cache's length."""

from xinf.model.llm.transformers.family import Family, override_families


@override_families("llama4_text")
class Llama4(Family):
    def why_not_batched(self) -> str | None:
        if self.config.attn_temperature_tuning and self.context_length >= self.config.floor_scale:
            return "its attention temperature follows the cache's length, padding included"
        return super().why_not_batched()
