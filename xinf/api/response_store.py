"""Keeps recent responses in memory, for `previous_response_id` and for reading again."""

import pickle
from collections import Counter, defaultdict
from dataclasses import dataclass
from typing import Any

from xinf.api.keyring import Caller
from xinf.errors import NotFoundError
from xinf.model.llm.chat import Message

MAX_ENTRIES = 4096
MAX_BYTES = 128 * 2**20


@dataclass(frozen=True, slots=True)
class StoredResponse:
    body: dict[str, Any]
    conversation: tuple[Message, ...]  # all of it, so that it outlives the responses before it


class ResponseStore:
    """Each key sees only its own. When it is full, the key that holds the most gives way."""

    def __init__(self, max_entries: int = MAX_ENTRIES, max_bytes: int = MAX_BYTES) -> None:
        self._max_entries = max_entries
        self._max_bytes = max_bytes
        # By id, the least recently used first. They are pickled so that their size is known.
        self._held: defaultdict[Caller, dict[str, bytes]] = defaultdict(dict)
        self._entries: Counter[Caller] = Counter()
        self._bytes: Counter[Caller] = Counter()

    def put(self, owner: Caller, response_id: str, response: StoredResponse) -> None:
        data = pickle.dumps(response)
        if len(data) > self._max_bytes:  # a conversation's images add up, and nothing makes room
            return
        self._add(owner, response_id, data)
        for used, limit in ((self._entries, self._max_entries), (self._bytes, self._max_bytes)):
            while used.total() > limit:
                [(largest, _)] = used.most_common(1)
                self._take(largest, next(iter(self._held[largest])))

    def get(self, owner: Caller, response_id: str) -> StoredResponse:
        data = self._take(owner, response_id)
        self._add(owner, response_id, data)
        response: StoredResponse = pickle.loads(data)
        return response

    def delete(self, owner: Caller, response_id: str) -> None:
        self._take(owner, response_id)

    def _add(self, owner: Caller, response_id: str, data: bytes) -> None:
        self._held[owner][response_id] = data
        self._entries[owner] += 1
        self._bytes[owner] += len(data)

    def _take(self, owner: Caller, response_id: str) -> bytes:
        data = self._held[owner].pop(response_id, None)
        if data is None:
            raise NotFoundError(
                f"This key has no stored response {response_id!r:.80}. Only recent ones are kept, "
                "and none outlives the server. Send the whole conversation as input.",
                code="response_not_found",
            )
        self._entries[owner] -= 1
        self._bytes[owner] -= len(data)
        return data
