"""Ends a model's reasoning at a budget of tokens, on any engine.

An engine cannot be told to write a tag. So its request is replaced by one whose prompt has the
reasoning so far and the closing tag, most of which the prefix cache holds.
"""

from dataclasses import dataclass, field, replace

from xinf.engine.request import Constraint, Request


@dataclass(frozen=True, slots=True)
class Budget:
    """Of one choice."""

    tokens: int
    closing: tuple[int, ...]
    constraint: Constraint | None  # of what follows the closing tokens
    context_length: int
    written: list[int] = field(default_factory=list)

    def sequel(self, request: Request) -> Request | None:
        """The request for the answer, unless its limits leave no room for one."""
        reply = (*self.written, *self.closing)
        room = self.context_length - len(request.prompt)
        left = min(request.max_tokens or room, room) - len(reply)
        if left < 1:
            return None
        return replace(
            request,
            id=f"{request.id}/answer",
            prompt=(*request.prompt, *reply),
            max_tokens=left,
            constraint=self.constraint,
            shares_prompt=False,
        )
