"""Keeps a constraint's work off the step thread."""

from collections.abc import Callable
from concurrent.futures import Executor, Future

from xinf.engine.request import Constraint
from xinf.errors import XinfError


class Guide:
    """Works out one sequence's next mask while the model works out its next logits."""

    def __init__(
        self, constraint: Constraint, threads: Executor, on_ready: Callable[[], None]
    ) -> None:
        self._constraint = constraint
        self._threads = threads
        self._on_ready = on_ready
        self._mask = self._start(None)

    def advance(self, token_id: int) -> None:
        """The token was sampled under the present mask."""
        self._mask = self._start(token_id)

    def mask(self) -> bytes | None:
        """`None` if it is not ready. Raises `XinfError` if the constraint failed."""
        if not self._mask.done():
            return None
        if error := self._mask.exception():  # a native library's panic is no `Exception`
            raise XinfError(f"The grammar failed: {error}") from error
        return self._mask.result()

    def _start(self, token_id: int | None) -> Future[bytes]:
        def compute() -> bytes:
            if token_id is not None:
                self._constraint.accept(token_id)
            return self._constraint.allowed()

        mask = self._threads.submit(compute)
        mask.add_done_callback(lambda _: self._on_ready())
        return mask
