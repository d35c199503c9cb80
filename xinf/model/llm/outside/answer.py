"""One request's tokens so far, under the built-in engine's rules for how a request ends."""

from dataclasses import replace

from xinf.engine.request import FinishReason, Output, Request, TokenScore
from xinf.model.llm.outside.dialect import Progress


class Answer:
    def __init__(self, request: Request, context_length: int) -> None:
        room = context_length - len(request.prompt)
        self.request = request
        self.token_ids: list[int] = []
        self.num_cached_tokens = 0
        self.has_stopped = False  # the engine has, though the request may not be complete
        self._max_tokens = min(request.max_tokens or room, room)
        self._num_before = 0  # generated before the present call
        self._num_taken = 0
        self._scores: list[TokenScore] = []
        self._prompt_scores: tuple[TokenScore, ...] = ()

    @property
    def reason(self) -> FinishReason | None:
        if self.token_ids and self.token_ids[-1] in self.request.stop_token_ids:
            return "stop"
        return "length" if len(self.token_ids) >= self._max_tokens else None

    @property
    def has_grown(self) -> bool:
        """In the present call."""
        return len(self.token_ids) > self._num_before

    def remainder(self) -> Request:
        """Begins a call to the engine: the request for what is still to come."""
        self._num_before, self.has_stopped = len(self.token_ids), False
        return replace(
            self.request,
            prompt=(*self.request.prompt, *self.token_ids),
            max_tokens=self._max_tokens - self._num_before,
            prompt_logprobs=None if self.token_ids else self.request.prompt_logprobs,
        )

    def add(self, progress: Progress) -> None:
        if not self._num_before:
            self.num_cached_tokens = max(self.num_cached_tokens, progress.num_cached_tokens)
        self.has_stopped |= progress.has_stopped
        self._prompt_scores += progress.prompt_scores
        for index, token_id in enumerate(progress.token_ids):
            if self.reason is not None:
                break
            self.token_ids.append(token_id)
            self._scores += progress.scores[index : index + 1]

    def take(self, reason: FinishReason | None = None, error: str | None = None) -> Output:
        """What is new. The last token waits for the finish reason, which must come with it."""
        end = len(self.token_ids) - (reason is None and self.reason is not None)
        start, self._num_taken = self._num_taken, end
        prompt_scores, self._prompt_scores = self._prompt_scores, ()
        return Output(
            self.request.id,
            tuple(self.token_ids[start:end]),
            reason,
            self.num_cached_tokens,
            error,
            tuple(self._scores[start:end]),
            prompt_scores,
        )
