"""What a model's files say about text: its tokens, its chat templates and where it stops."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, runtime_checkable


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


@runtime_checkable
class RendersChats(Protocol):
    """A vocabulary whose model may bring code that renders chats, in place of plain Jinja."""

    has_own_renderer: bool

    def render_chat(self, turns: list[dict[str, Any]], options: Mapping[str, Any]) -> str:
        """The options are those of transformers' `apply_chat_template`."""
