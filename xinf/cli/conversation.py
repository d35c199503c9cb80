"""Prompts in and streamed replies out, once or in a loop."""

import sys
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from typing import TYPE_CHECKING, Any, Protocol

from xinf.cli import terminal
from xinf.errors import InvalidRequestError, OverloadedError

if TYPE_CHECKING:
    from xinf.client import RESTfulChatModelHandle, RESTfulGenerateModelHandle


class Speaker(Protocol):
    def reply(self, prompt: str) -> Generator[str]:
        """The pieces of the model's reply. Closing the generator stops the model."""

    def forget(self) -> None:
        """Start again with no history."""


class Completion:
    """Continues each prompt by itself."""

    def __init__(self, model: "RESTfulGenerateModelHandle", sampling: Mapping[str, Any]) -> None:
        self._model = model
        self._config = {**sampling, "stream": True}

    def reply(self, prompt: str) -> Generator[str]:
        with closing(self._model.generate(prompt, self._config)) as chunks:
            for chunk in chunks:
                yield "".join(choice["text"] for choice in chunk["choices"])

    def forget(self) -> None:
        pass


class Chat:
    """Remembers each exchange that ran to its end."""

    def __init__(
        self, model: "RESTfulChatModelHandle", sampling: Mapping[str, Any], system: str | None
    ) -> None:
        if not hasattr(model, "chat"):
            raise InvalidRequestError(
                f"{model.model_uid} has no chat template, so it can only continue a text. "
                "Use `xinf generate`, or `xinf run` without --system."
            )
        self._model = model
        self._config = {**sampling, "stream": True}
        self._opening = [] if system is None else [{"role": "system", "content": system}]
        self._messages = self._opening

    def reply(self, prompt: str) -> Generator[str]:
        messages = [*self._messages, {"role": "user", "content": prompt}]
        answer = ""
        with closing(self._model.chat(messages, generate_config=self._config)) as chunks:
            for chunk in chunks:
                piece = "".join(choice["delta"].get("content") or "" for choice in chunk["choices"])
                answer += piece
                yield piece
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
    last = "\n"
    try:
        with closing(speaker.reply(prompt)) as pieces:
            for piece in pieces:
                terminal.write(piece)
                last = piece or last
    finally:
        if not last.endswith("\n"):
            terminal.write("\n")
