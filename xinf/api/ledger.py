"""Keeps account of requests: whose the open ones are, and what the finished ones used."""

from collections import Counter, defaultdict
from collections.abc import Collection, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from xinf.api.keyring import Caller, Keyring
from xinf.model.llm.generation import Ending
from xinf.model.llm.latency import Histogram


@dataclass(frozen=True, slots=True)
class Entry:
    """A request, from its arrival. Until a model has admitted it, `uid` may name none."""

    id: str
    name: str | None  # the caller's own `request_id`
    uid: str
    caller: Caller
    replica_id: str | None = None  # the only one that can serve it


@dataclass(slots=True)
class ModelTotals:
    """Since the server started, over all of a model's replicas and their restarts."""

    requests: Counter[str] = field(default_factory=Counter)  # by finish reason
    prompt_tokens: int = 0
    cached_tokens: int = 0
    completion_tokens: int = 0
    first_token: Histogram = field(default_factory=Histogram)
    between_tokens: Histogram = field(default_factory=Histogram)


class Ledger:
    def __init__(self, keyring: Keyring) -> None:
        self.totals: defaultdict[str, ModelTotals] = defaultdict(ModelTotals)  # by uid
        self.errors: Counter[int] = Counter()  # error replies, by HTTP status
        self._keyring = keyring
        self._open: set[Entry] = set()

    @contextmanager
    def open(self, entry: Entry) -> Iterator[None]:
        self._open.add(entry)
        try:
            yield
        finally:
            self._open.remove(entry)

    def abortable(self, caller: Caller, name: str) -> list[str]:
        """What `caller` may abort by this id or name. An inference key reaches only its own."""
        if caller.role == "admin":
            return [name]
        return [e.id for e in self._open if e.caller == caller and name in (e.id, e.name)]

    def count(self, entry: Entry, ending: Ending, admission_seconds: float = 0.0) -> None:
        """For a request that was not refused. Admission includes waking and tokenizing."""
        self._keyring.charge(entry.caller, ending.prompt_tokens, ending.completion_tokens)
        totals = self.totals[entry.uid]
        totals.requests[ending.reason] += 1
        totals.prompt_tokens += ending.prompt_tokens
        totals.cached_tokens += ending.cached_tokens
        totals.completion_tokens += ending.completion_tokens
        if latency := ending.latency:
            totals.first_token.observe(admission_seconds + latency.first_token_seconds)
            totals.between_tokens.add(latency.between_tokens)

    def keep_only(self, uids: Collection[str]) -> None:
        for uid in self.totals.keys() - uids:
            del self.totals[uid]
