"""How one engine's completion route spells a request and its answer."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, ClassVar

from xinf.engine.engine import EngineInfo
from xinf.engine.request import Request, TokenScore
from xinf.errors import InvalidRequestError
from xinf.model.llm.outside.child import Child
from xinf.model.llm.outside.events import post
from xinf.model.llm.outside.vision import Illustrated, OutsideVision


@dataclass(frozen=True, slots=True)
class Progress:
    """What one event adds. A stop token is one of `token_ids`, like any other."""

    token_ids: tuple[int, ...] = ()
    scores: tuple[TokenScore, ...] = ()
    prompt_scores: tuple[TokenScore, ...] = ()  # of all but the prompt's first token
    num_cached_tokens: int = 0
    has_stopped: bool = False  # by its own choice, and not for want of room


Reader = Callable[[Mapping[str, Any]], Progress]


class Dialect(ABC):
    """Only translates. The adapter counts tokens, finds stop tokens and gives finish reasons."""

    route: ClassVar[str]  # answers a POST with server-sent events, each of them a JSON object

    def __init__(self, info: EngineInfo) -> None:
        self.info = info

    def route_for(self, request: Request) -> str:
        return self.route

    def takes_turns(self, request: Request) -> bool:
        """Whether it must not run beside the other choices of its call."""
        return False

    @abstractmethod
    def body(self, request: Request) -> Mapping[str, Any]:
        """The JSON to post, or a `refusal`. `max_tokens` is set, and fits in the context.

        The engine should stop at `stop_token_ids` and no others. If it stops at another, it is
        asked again, with the tokens so far as its prompt.
        """

    @abstractmethod
    def reader(self, request: Request) -> Reader:
        """Reads this request's events in order, but none that has an "error". It may raise."""

    async def generate(
        self, child: Child, request: Request, report: Callable[[Progress], bool]
    ) -> None:
        """One call to the engine. It hangs up if `report` returns true."""
        read = self.reader(request)
        route = self.route_for(request)
        await post(child, route, self.body(request), lambda event: report(read(event)))

    def illustrated(self, request: Request) -> Illustrated:
        """The prompt of a request that has images."""
        assert isinstance(self.info.vision, OutsideVision)
        return self.info.vision.prompt_of(request)


def refusal(engine: str, param: str, why: str) -> InvalidRequestError:
    return InvalidRequestError(
        f"{param}: {engine} {why}. Leave it out, or launch the model on another engine.",
        param=param,
        code="unsupported_parameter",
    )
