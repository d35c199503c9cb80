"""Admits a chat's images, fetches them, and gives the work on them threads of its own."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from typing import TypeVar

from xinf import settings
from xinf.errors import InvalidRequestError, OverloadedError
from xinf.model.llm.chat import Chat, Image
from xinf.model.llm.images.decoding import MAX_FILE_BYTES, MAX_IMAGES, refusal
from xinf.model.llm.images.fetching import Fetcher, FetchError

FETCH_SECONDS = 10.0  # for all of a request's URLs
MAX_FETCHED_BYTES = 32 * 2**20  # the same
MAX_WAITING_BYTES = 2**30  # of all the requests whose images are not decoded yet
_QUEUE_SECONDS = 10.0  # with the fetch, well within the 30 after which a replica counts as frozen
_THREADS = 2  # each may hold half a gigabyte of pixels
_BUSY = "Too many images are waiting to be read. Try again shortly."

T = TypeVar("T")


class Intake:
    """Lives on the model's event loop. However many images wait, no text waits behind them."""

    def __init__(
        self,
        model_name: str,
        has_vision: bool,
        why_not: str | None = None,
        fetcher: Fetcher | None = None,
    ) -> None:
        """`why_not` is for a model that has a vision encoder, which its engine cannot use."""
        self._model_name = model_name
        self._has_vision = has_vision
        self._why_not = f" ({why_not:.300})" if why_not else ""
        self._fetcher = fetcher or Fetcher()
        self._threads = ThreadPoolExecutor(_THREADS, "images")
        self._free_threads = asyncio.Semaphore(_THREADS)
        self._waiting_bytes = 0

    async def run(self, chat: Chat, work: Callable[[Chat], T]) -> T:
        """Call `work` on a thread, with the chat's links replaced by their files."""
        images = chat.images
        self._check(images)
        links = [image for image in images if not _is_inline(image)]
        size = sum(len(image.source) for image in images)
        size += min(len(links) * MAX_FILE_BYTES, MAX_FETCHED_BYTES)
        if self._waiting_bytes + size > MAX_WAITING_BYTES:
            raise OverloadedError(_BUSY)
        self._waiting_bytes += size
        try:
            return await self._on_a_thread(work, _with_files(chat, await self._fetch(links)))
        finally:
            self._waiting_bytes -= size

    async def _on_a_thread(self, work: Callable[[Chat], T], chat: Chat) -> T:
        try:
            await asyncio.wait_for(self._free_threads.acquire(), _QUEUE_SECONDS)
        except TimeoutError:
            raise OverloadedError(_BUSY) from None
        try:
            return await asyncio.get_running_loop().run_in_executor(self._threads, work, chat)
        finally:
            self._free_threads.release()

    def _check(self, images: tuple[Image, ...]) -> None:
        if not self._has_vision:
            raise InvalidRequestError(
                f"{images[0].param}: {self._model_name} does not support images, as launched"
                f'{self._why_not}. Leave them out, or use a model with the ability "vision".',
                param=images[0].param,
                code="unsupported_parameter",
            )
        if len(images) > MAX_IMAGES:
            problem = f"a request may have {MAX_IMAGES} images, and this has {len(images)}."
            raise refusal(images[MAX_IMAGES], problem)
        for image in images:
            if _is_inline(image):
                continue
            if not str(image.source[:8]).lower().startswith(("http://", "https://")):
                raise refusal(image, "send a data URL, as in data:image/png;base64,iVBOR...")
            if not settings.fetches_images():
                raise refusal(
                    image,
                    "this server does not fetch images. Send a data URL, or ask its operator to "
                    "set XINF_FETCH_IMAGES=1 for the workers.",
                )

    async def _fetch(self, links: list[Image]) -> dict[str | bytes, bytes]:
        """One after another, so that a request opens one connection at a time."""
        files: dict[str | bytes, bytes] = {}
        room = MAX_FETCHED_BYTES
        deadline = asyncio.get_running_loop().time() + FETCH_SECONDS
        for image in links:
            if image.source in files:
                continue
            try:
                async with asyncio.timeout_at(deadline):
                    file = await self._fetcher.fetch(str(image.source), min(room, MAX_FILE_BYTES))
            except FetchError as error:
                raise refusal(image, f"could not fetch the image: {error}.") from None
            except TimeoutError:
                problem = f"fetching the request's images took more than {FETCH_SECONDS:g} seconds."
                raise refusal(image, problem) from None
            files[image.source] = file
            room -= len(file)
        return files


def _is_inline(image: Image) -> bool:
    return isinstance(image.source, bytes) or image.source[:5].lower() == "data:"


def _with_files(chat: Chat, files: dict[str | bytes, bytes]) -> Chat:
    def fetched(image: Image) -> Image:
        return image if _is_inline(image) else replace(image, source=files[image.source])

    messages = (replace(m, images=tuple(map(fetched, m.images))) for m in chat.messages)
    return replace(chat, messages=tuple(messages)) if files else chat
