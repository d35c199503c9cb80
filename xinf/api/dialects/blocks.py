"""What the Responses and Messages APIs share: a reply is a list of blocks, one open at a time."""

from abc import ABC, abstractmethod
from dataclasses import dataclass, field
from typing import Literal
from uuid import uuid4

from pydantic_core import from_json, to_json

from xinf.api.replies import Json
from xinf.model.llm.deltas import CallArguments, CallStart, Delta, Finish, Reasoning, Text
from xinf.model.llm.generation import Ending

Kind = Literal["text", "reasoning", "call"]


@dataclass(frozen=True, slots=True)
class Block:
    index: int
    kind: Kind
    name: str = ""  # of the tool that it calls
    key: str = field(default_factory=lambda: uuid4().hex[:24])  # to make its ids from
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)

    @property
    def arguments(self) -> Json:
        """As much of the object as there is, for a call that was cut short."""
        try:
            read = from_json(self.text, allow_partial="trailing-strings")
        except ValueError:
            return {}
        # A model can write 1e999, which JSON can hold only as text.
        read = from_json(to_json(read, inf_nan_mode="strings"))
        return read if isinstance(read, dict) else {}


class BlockReply(ABC):
    """The common part of a `Dialect`. Each hook returns events."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.finish: Finish | None = None

    @property
    def is_cut_short(self) -> bool:
        return self.finish is not None and self.finish.reason in ("length", "abort")

    @abstractmethod
    def _begin(self, block: Block) -> str: ...

    @abstractmethod
    def _extend(self, block: Block, text: str) -> str: ...

    @abstractmethod
    def _end(self, block: Block) -> str: ...

    @abstractmethod
    def _conclude(self, ending: Ending) -> str: ...

    @abstractmethod
    def _result(self, ending: Ending) -> Json: ...

    def whole(self, deltas: list[Delta], ending: Ending) -> Json:
        self.events(deltas)
        self.finish = self.finish or Finish("abort")
        return self._result(ending)

    def events(self, deltas: list[Delta]) -> str:
        events = []
        for _, part in deltas:
            match part:
                case Text(text) | Reasoning(text) if text:
                    kind: Kind = "text" if isinstance(part, Text) else "reasoning"
                    if not self.blocks or self.blocks[-1].kind != kind:
                        events.append(self._open(kind))
                    events.append(self._write(text))
                case CallStart(name):
                    events.append(self._open("call", name))
                case CallArguments(text):
                    events.append(self._write(text))
                case Finish():
                    self.finish = part
        return "".join(events)

    def closing(self, ending: Ending) -> str:
        self.finish = self.finish or Finish("abort")
        return self._end_latest() + self._conclude(ending)

    def _open(self, kind: Kind, name: str = "") -> str:
        block = Block(len(self.blocks), kind, name)
        events = self._end_latest()
        self.blocks.append(block)
        return events + self._begin(block)

    def _write(self, text: str) -> str:
        self.blocks[-1].pieces.append(text)
        return self._extend(self.blocks[-1], text)

    def _end_latest(self) -> str:
        return self._end(self.blocks[-1]) if self.blocks else ""
