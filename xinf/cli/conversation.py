"""Prompts in and streamed replies out, once or in a loop."""

import sys
from collections.abc import Callable, Generator, Iterable, Mapping, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import groupby
from typing import TYPE_CHECKING, Any, Protocol

from xinf.cli import terminal
from xinf.errors import InvalidRequestError, OverloadedError

if TYPE_CHECKING:
    from xinf.client import RESTfulChatModelHandle, RESTfulGenerateModelHandle


@dataclass(frozen=True, slots=True)
class Piece:
    text: str
    is_reasoning: bool = False


class Speaker(Protocol):
    def reply(self, prompt: str) -> Generator[Piece]:
        """The pieces of the model's reply. Closing the generator stops the model."""

    def forget(self) -> None:
        """Start again with no history."""


class Completion:
    """Continues each prompt by itself."""

    def __init__(self, model: "RESTfulGenerateModelHandle", config: Mapping[str, Any]) -> None:
        self._model = model
        self._config = config

    def reply(self, prompt: str) -> Generator[Piece]:
        with closing(_choices(self._model.generate(prompt, self._config))) as choices:
            for choice in choices:
                yield Piece(choice["text"])

    def forget(self) -> None:
        pass


class Chat:
    """Remembers each exchange that ran to its end, without its reasoning.

    `images` are URLs, which go with the first prompt of a conversation.
    """

    def __init__(
        self,
        model: "RESTfulChatModelHandle",
        config: Mapping[str, Any],
        system: str | None,
        enable_thinking: bool | None = None,
        images: Sequence[str] = (),
    ) -> None:
        if not hasattr(model, "chat"):
            raise InvalidRequestError(
                f"{model.model_uid} has no chat template, so it can only continue a text. "
                "Use `xinf generate`, or `xinf run` without --system and --image."
            )
        self._model = model
        self._config = config
        self._enable_thinking = enable_thinking
        self._images = [{"type": "image_url", "image_url": {"url": url}} for url in images]
        self._opening: list[dict[str, Any]] = (
            [] if system is None else [{"role": "system", "content": system}]
        )
        self._messages = self._opening

    def reply(self, prompt: str) -> Generator[Piece]:
        has_images = self._images and self._messages is self._opening
        content = [*self._images, {"type": "text", "text": prompt}] if has_images else prompt
        messages = [*self._messages, {"role": "user", "content": content}]
        answer = ""
        reply = self._model.chat(messages, None, self._enable_thinking, self._config)
        with closing(_choices(reply)) as choices:
            for choice in choices:
                said = choice["delta"] if "delta" in choice else choice["message"]
                if reasoning := said.get("reasoning_content"):
                    yield Piece(reasoning, is_reasoning=True)
                if text := said.get("content"):
                    answer += text
                    yield Piece(text)
        self._messages = [*messages, {"role": "assistant", "content": answer}]

    def forget(self) -> None:
        self._messages = self._opening


def converse(speaker: Speaker, prompt: str | None) -> None:
    """Answer `prompt`. Without one, answer what is typed until Ctrl-D."""
    if prompt is not None:
        _print_reply(speaker, prompt)
        return
    with suppress(ImportError):
        import readline  # noqa: F401  (importing it gives `input` line editing and history)
    terminal.note("Ctrl-C stops a reply, /clear forgets the conversation, and Ctrl-D leaves.")
    while (line := _ask()) is not None:
        try:
            if line.strip() == "/clear":
                speaker.forget()
            elif line.strip():
                _print_reply(speaker, line)
        except KeyboardInterrupt:
            pass
        except (InvalidRequestError, OverloadedError) as error:
            terminal.error(error.message)


def _choices(reply: dict[str, Any] | Generator[dict[str, Any]]) -> Generator[dict[str, Any]]:
    """Those of a whole reply, or of each chunk of a stream."""
    if isinstance(reply, dict):
        yield from reply["choices"]
        return
    with closing(reply):
        for chunk in reply:
            yield from chunk["choices"]


def _ask() -> str | None:
    try:
        if sys.stdout.isatty():
            return input("> ")
        print("> ", end="", file=sys.stderr, flush=True)  # `input` would put it among the replies
        return input()
    except EOFError:
        terminal.note("")
        return None


def _print_reply(speaker: Speaker, prompt: str) -> None:
    with closing(speaker.reply(prompt)) as pieces:
        for is_reasoning, run in groupby(pieces, lambda piece: piece.is_reasoning):
            _print_run(run, terminal.write_aside if is_reasoning else terminal.write)


def _print_run(pieces: Iterable[Piece], write: Callable[[str], None]) -> None:
    """Ends the line, however the pieces end."""
    last = "\n"
    try:
        for piece in pieces:
            write(piece.text)
            last = piece.text or last
    finally:
        if not last.endswith("\n"):
            write("\n")
