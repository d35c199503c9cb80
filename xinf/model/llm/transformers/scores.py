"""Log probabilities of given tokens, from the model's own logits."""

from collections.abc import Sequence

import torch
from torch import Tensor

from xinf.engine.request import Prediction, Reading, TokenScore

_ROWS_AT_ONCE = 32  # each is widened to float32 and copied once more

_Top = tuple[tuple[int, float], ...]


def score(logits: Tensor, token_ids: Sequence[int], num_top: int) -> list[TokenScore]:
    """`logits` is [tokens, vocabulary], and each row predicts its token."""
    chosen: list[float] = []
    top: list[_Top] = []
    targets = torch.tensor(token_ids, device=logits.device)[:, None]
    for rows, ids in zip(logits.split(_ROWS_AT_ONCE), targets.split(_ROWS_AT_ONCE), strict=True):
        logprobs = rows.log_softmax(-1, dtype=torch.float32)
        chosen += logprobs.gather(1, ids)[:, 0].tolist()
        top += _likeliest(logprobs, num_top)
    return [TokenScore(*fields) for fields in zip(token_ids, chosen, top, strict=True)]


def predict(logits: Tensor, hidden: Tensor, reading: Reading) -> list[Prediction]:
    """Both have a row for each of some positions."""
    chosen: list[list[float]] = []
    top: list[_Top] = []
    for rows in logits.split(_ROWS_AT_ONCE):
        logprobs = rows.log_softmax(-1, dtype=torch.float32)
        chosen += logprobs[:, list(reading.token_ids)].tolist()
        top += _likeliest(logprobs, reading.top_k)
    states = hidden[:, : None if reading.hidden_state else 0].tolist()
    return list(map(Prediction, top, map(tuple, chosen), map(tuple, states)))


def _likeliest(logprobs: Tensor, count: int) -> list[_Top]:
    values, indices = logprobs.topk(min(count, logprobs.shape[1]))
    pairs = zip(indices.tolist(), values.tolist(), strict=True)
    return [tuple(zip(*pair, strict=True)) for pair in pairs]
