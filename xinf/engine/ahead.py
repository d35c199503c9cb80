"""Chunks that compute tokens which have not been sampled yet. A wrong one is only wasted."""

from dataclasses import replace

from xinf.engine.page_pool import PagePool
from xinf.engine.sequence import Sequence
from xinf.engine.step import PENDING, Chunk


def must_wait(sequence: Sequence) -> bool:
    """Whether its next step needs its last token on the host."""
    return not _can_run_ahead(sequence) or sequence.request.sampling.has_penalties


def look_ahead(sequence: Sequence, pool: PagePool) -> Chunk | None:
    """For the token that the step in flight will sample."""
    start = len(sequence.tokens)
    is_sampling = sequence.is_in_flight and sequence.num_scheduled_tokens == start
    goes_on = start + 1 < sequence.max_length
    if not (is_sampling and goes_on and pool.reserve(sequence, start + 1)):
        return None
    sequence.num_scheduled_tokens += 1
    pages, images = tuple(sequence.pages), sequence.request.images
    return Chunk(sequence.id, (PENDING,), start, pages, True, 0, images, sequence.adapter)


def with_guesses(chunk: Chunk, sequence: Sequence, pool: PagePool, limit: int) -> Chunk:
    is_decode = len(chunk.tokens) == 1 and chunk.needs_logits
    if not (is_decode and _can_run_ahead(sequence) and sequence.request.logprobs is None):
        return chunk
    limit = min(limit, sequence.max_length - chunk.end - 1)
    guesses = sequence.drafter.guess(sequence.tokens, limit)
    if not (guesses and pool.reserve(sequence, end := chunk.end + len(guesses))):
        return chunk
    sequence.num_scheduled_tokens = end
    pages = tuple(sequence.pages[: pool.pages_for(end)])
    return replace(chunk, tokens=chunk.tokens + guesses, pages=pages, num_guessed=len(guesses))


def _can_run_ahead(sequence: Sequence) -> bool:
    return sequence.guide is None and sequence.request.context_id is None
