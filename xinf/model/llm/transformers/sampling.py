"""Turns logits into tokens. All of a request's state is its own, so neighbours never affect it."""

import hashlib
import math
import secrets
from collections import Counter

import numpy as np
import torch
from torch import Tensor

from xinf.engine.request import SamplingParams
from xinf.engine.step import Admission

_GREEDY_BELOW = 1e-5
_NUCLEUS_GUESS = 256  # most nuclei are smaller, and then the vocabulary need not be sorted


class Sampler:
    """One sequence's choices. They follow from its seed and tokens, so preemption loses nothing."""

    def __init__(self, admission: Admission) -> None:
        self._params = admission.sampling
        self._seed = secrets.randbits(64) if self._params.seed is None else self._params.seed
        self._prompt = set(admission.prompt)
        self._counts = Counter(admission.generated)

    def record(self, token: int) -> None:
        self._counts[token] += 1

    def perturb(self, logits: Tensor) -> None:
        """Change `logits`, [vocabulary], in place so that their maximum is the sampled token."""
        self._penalize(logits)
        if self._params.temperature < _GREEDY_BELOW:
            return
        logits.sub_(logits.max()).div_(self._params.temperature)
        cutoff = _cutoff(logits, self._params)
        logits.masked_fill_(logits < cutoff, -torch.inf)
        # The Gumbel-max trick. Unlike a walk along the cumulative sum, rounding in other tokens'
        # logits cannot move the choice.
        uniform = torch.rand(logits.shape, device=logits.device, generator=self._generator(logits))
        logits.sub_(uniform.clamp_(min=1e-20).log_().neg_().log_())

    def _penalize(self, logits: Tensor) -> None:
        params = self._params
        if params.logit_bias:
            tokens, biases = zip(*params.logit_bias, strict=True)
            logits[list(tokens)] += logits.new_tensor(biases)
        if params.repetition_penalty != 1:
            seen = list(self._prompt.union(self._counts))
            old, penalty = logits[seen], params.repetition_penalty
            largest = torch.finfo(logits.dtype).max
            logits[seen] = torch.where(old > 0, old / penalty, old * penalty).clamp(max=largest)
        if self._counts and (params.presence_penalty or params.frequency_penalty):
            counts = logits.new_tensor([*self._counts.values()])
            logits[[*self._counts]] -= params.presence_penalty + params.frequency_penalty * counts

    def _generator(self, logits: Tensor) -> torch.Generator:
        digest = hashlib.blake2b(f"{self._seed} {self._counts.total()}".encode(), digest_size=8)
        return torch.Generator(logits.device).manual_seed(int.from_bytes(digest.digest()))


def forbid(logits: Tensor, allowed: bytes) -> None:
    """Rule out, in place, each token whose bit is not set. Ids past the last bit have none."""
    bits = np.unpackbits(np.frombuffer(allowed, np.uint8), count=len(logits), bitorder="little")
    logits.masked_fill_(torch.from_numpy(bits == 0).to(logits.device), -torch.inf)


def _cutoff(logits: Tensor, params: SamplingParams) -> float:
    """The lowest logit that passes top_k, then top_p, then min_p. The highest logit is 0."""
    cutoff = -math.inf
    if 0 < params.top_k < len(logits):
        logits = logits.topk(params.top_k).values
        cutoff = float(logits[-1])
    if params.top_p < 1:
        total = logits.logsumexp(0)
        for count in (min(_NUCLEUS_GUESS, len(logits)), len(logits)):
            best = logits.topk(count).values
            num_short = int(((best - total).exp().cumsum(0) < params.top_p).sum())
            if num_short < count:
                cutoff = float(best[num_short])
                break
    return max(cutoff, math.log(params.min_p)) if params.min_p else cutoff
