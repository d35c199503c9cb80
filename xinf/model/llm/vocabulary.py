"""What a model's files say about text: its tokens, its chat templates and where it stops."""

from collections.abc import Mapping, Sequence
from typing import Protocol


class Vocabulary(Protocol):
    """Any thread may call its methods. Only `decode` is fast enough for the event loop."""

    chat_templates: Mapping[str, str]  # "default", and for a few models "tool_use"
    template_tokens: Mapping[str, str]  # what a template knows as bos_token, eos_token and so on
    special_tokens: Mapping[str, int]  # those that `decode` leaves out, by their text
    stop_token_ids: frozenset[int]

    def encode(self, text: str, add_special_tokens: bool) -> Sequence[int]:
        """The text of a special token becomes that token."""

    def decode(self, token_ids: list[int]) -> str: ...

    def pieces(self) -> Sequence[bytes]:
        """Each token's bytes, by id. A special token has its text."""
