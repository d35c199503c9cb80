"""Keeps a constraint's work off the step thread."""

from collections.abc import Callable
from concurrent.futures import Executor, Future
from typing import TYPE_CHECKING

from xinf.engine.request import Constraint

if TYPE_CHECKING:
    from xinf.engine.step import Step

Masks = dict[int, bytes | str | None]
"""For each guided sequence that has logits: its mask, why that failed, or `None` if it is late."""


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

    def mask(self) -> bytes | str | None:
        if not self._mask.done():
            return None
        if error := self._mask.exception():  # a native library's panic is no `Exception`
            return f"The grammar failed: {error}"
        return self._mask.result()

    def _start(self, token_id: int | None) -> Future[bytes]:
        def compute() -> bytes:
            if token_id is not None:
                self._constraint.accept(token_id)
            return self._constraint.allowed()

        mask = self._threads.submit(compute)
        mask.add_done_callback(lambda _: self._on_ready())
        return mask


class Guides:
    """Those of the running sequences. It must see every step, in order."""

    def __init__(self) -> None:
        self._by_sequence: dict[int, Guide] = {}
        self._owed: set[int] = set()  # sequences that have logits, and no mask yet

    def masks_for(self, step: "Step") -> Masks:
        for sequence_id in step.released:
            self._by_sequence.pop(sequence_id, None)
            self._owed.discard(sequence_id)
        self._by_sequence.update((a.sequence_id, a.guide) for a in step.admitted if a.guide)
        if not self._by_sequence:
            return {}
        self._owed.update(a.sequence_id for a in step.admitted if a.logits is not None)
        self._owed.update(chunk.sequence_id for chunk in step.chunks if chunk.needs_logits)
        masks = {
            id_: self._by_sequence[id_].mask() for id_ in self._by_sequence.keys() & self._owed
        }
        self._owed = {sequence_id for sequence_id, mask in masks.items() if mask is None}
        return masks
