"""The API keys and what each has used, in the state file. A secret is kept only as its hash."""

import hashlib
import hmac
import logging
import secrets
import sqlite3
import time
from collections import defaultdict
from dataclasses import asdict, dataclass
from pathlib import Path

from xinf.cluster.store import explained, open_database
from xinf.errors import ConflictError, NotFoundError, XinfError
from xinf.protocol.keys import KeyDescription, KeyRequest, NewKey, Role

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Caller:
    name: str | None  # of the key
    role: Role


ANYONE = Caller(None, "admin")  # on a server with no keys
OPERATOR = Caller("XINF_API_KEY", "admin")  # its row holds counts, and no hash


@dataclass(slots=True)
class _Usage:
    requests: int = 0
    prompt_tokens: int = 0
    completion_tokens: int = 0


class Keyring:
    """Other processes may edit the same file: what they change holds from the next call here."""

    def __init__(self, path: Path, operator_secret: str | None = None) -> None:
        self.path = path
        self._database = open_database(path)
        self._operator = {_hash(operator_secret): OPERATOR} if operator_secret else {}
        self._callers: dict[str, Caller | None] = {}  # by hash; `None` for a revoked key
        self._version: int | None = None  # of the file, when `_callers` was read
        self._unsaved: defaultdict[Caller, _Usage] = defaultdict(_Usage)

    @property
    def is_in_use(self) -> bool:
        """Revoked keys count, so that revoking the last one does not open the server."""
        return bool(self._current())

    @property
    def has_admin(self) -> bool:
        return any(caller and caller.role == "admin" for caller in self._current().values())

    def identify(self, secret: str) -> Caller | None:
        offered, found = _hash(secret), None
        for known, caller in self._current().items():
            if hmac.compare_digest(offered, known):
                found = caller
        return found

    def find(self, name: str) -> Caller | None:
        """The key of this name as it is now, unless it is revoked."""
        return next((each for each in self._current().values() if each and each.name == name), None)

    def create(self, request: KeyRequest) -> NewKey:
        if request.name == OPERATOR.name:
            raise ConflictError(f"{request.name} is reserved. Choose another name.", param="name")
        secret = f"xinf_{secrets.token_urlsafe(32)}"
        row = request.name, request.role, _hash(secret), int(time.time())
        with explained(self.path), self._database:
            try:
                self._database.execute(
                    "INSERT INTO keys (name, role, secret_hash, created) VALUES (?, ?, ?, ?)", row
                )
            except sqlite3.IntegrityError:
                raise ConflictError(
                    f"There is already a key named {request.name!r}, and a revoked key keeps its "
                    "name. Choose another.",
                    param="name",
                ) from None
        self._version = None
        return NewKey(name=request.name, role=request.role, secret=secret)

    def revoke(self, name: str) -> None:
        if name == OPERATOR.name:
            raise ConflictError(f"To revoke {name}, restart the server with another value for it.")
        revoke = "UPDATE keys SET revoked = coalesce(revoked, ?) WHERE name = ?"
        with explained(self.path), self._database:
            if not self._database.execute(revoke, (int(time.time()), name)).rowcount:
                raise NotFoundError(
                    f"There is no key named {name!r:.80} in {self.path}. See `xinf keys list`.",
                    code="key_not_found",
                )
        self._version = None

    def describe_all(self) -> list[KeyDescription]:
        self.save_usage()
        fields = list(KeyDescription.model_fields)
        with explained(self.path):
            rows = self._database.execute(f"SELECT {', '.join(fields)} FROM keys ORDER BY rowid")
            return [KeyDescription(**dict(zip(fields, row, strict=True))) for row in rows]

    def charge(self, caller: Caller, prompt_tokens: int, completion_tokens: int) -> None:
        """Count one request, in memory until `save_usage`."""
        if caller is not ANYONE:
            usage = self._unsaved[caller]
            usage.requests += 1
            usage.prompt_tokens += prompt_tokens
            usage.completion_tokens += completion_tokens

    def save_usage(self) -> None:
        """If the disk is full, the counts wait for the next call."""
        if not self._unsaved:
            return
        add = """
            INSERT INTO keys (name, role, created, requests, prompt_tokens, completion_tokens)
            VALUES (:name, :role, :now, :requests, :prompt_tokens, :completion_tokens)
            ON CONFLICT (name) DO UPDATE SET
                requests = requests + :requests,
                prompt_tokens = prompt_tokens + :prompt_tokens,
                completion_tokens = completion_tokens + :completion_tokens
        """
        now = {"now": int(time.time())}
        rows = [asdict(caller) | asdict(usage) | now for caller, usage in self._unsaved.items()]
        try:
            with explained(self.path), self._database:
                self._database.executemany(add, rows)
        except XinfError as error:
            logger.warning("The keys' token counts are not saved yet. %s", error)
        else:
            self._unsaved.clear()

    def close(self) -> None:
        self.save_usage()
        self._database.close()

    def _current(self) -> dict[str, Caller | None]:
        stored = "SELECT secret_hash, name, role, revoked FROM keys WHERE secret_hash NOT NULL"
        with explained(self.path):
            # This changes when another connection commits, and costs microseconds to read.
            [version] = self._database.execute("PRAGMA data_version").fetchone()
            if version != self._version:
                # Clients read XINF_API_KEY too, so it may hold a stored key. That keeps its role.
                self._callers = self._operator | {
                    secret_hash: None if revoked else Caller(name, role)
                    for secret_hash, name, role, revoked in self._database.execute(stored)
                }
                self._version = version
        return self._callers


def _hash(secret: str) -> str:
    """A stored secret has 256 random bits, so a salt or a slow hash would add nothing."""
    return hashlib.sha256(secret.encode(errors="replace")).hexdigest()
