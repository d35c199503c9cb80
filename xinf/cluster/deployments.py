"""What should run, by uid.

What a user asks for reaches the disk before anyone can see it, or fails. What the cluster finds
out for itself takes effect at once, and reaches the disk when it can.
"""

import logging
from collections.abc import Callable
from dataclasses import replace
from difflib import get_close_matches
from functools import partial
from typing import Any

from xinf.cluster.backlog import Backlog
from xinf.cluster.deployment import Deployment
from xinf.cluster.store import Store
from xinf.errors import ConflictError, LaunchError, NotFoundError, XinfError

logger = logging.getLogger(__name__)

_MAX_FAILURES_KEPT = 256


class Deployments:
    def __init__(self, store: Store, backlog: Backlog, clock: Callable[[], float]) -> None:
        self._store = store
        self._backlog = backlog
        self._clock = clock
        self._by_uid: dict[str, Deployment] = {}
        self._failures: dict[str, tuple[Deployment | None, XinfError]] = {}  # until it is reused
        for uid, document in store.read("launches").items():
            try:
                self._admit(Deployment.from_json(document))
            except (XinfError, ValueError) as cause:
                # Its engine may have been uninstalled. The row stays, for when it is back.
                error = LaunchError(f"The saved launch of {uid!r} cannot be restored: {cause}")
                logger.error("%s", error)
                self._failures[uid] = None, error

    def __contains__(self, uid: str) -> bool:
        return uid in self._by_uid

    def all(self) -> list[Deployment]:
        return list(self._by_uid.values())

    def failure(self, uid: str) -> XinfError | None:
        """Why the last launch under this uid came to nothing."""
        return self._failures[uid][1] if uid in self._failures else None

    def find(self, uid: str, *, or_failed: bool = False) -> Deployment:
        if deployment := self._by_uid.get(uid):
            return deployment
        if uid in self._failures:
            failed, error = self._failures[uid]
            if failed and or_failed:
                return failed
            advice = f"Its launch failed: {error.message}"
        elif near := get_close_matches(uid[:256], self._by_uid):
            advice = f"Did you mean {' or '.join(map(repr, near))}?"
        elif self._by_uid:
            advice = f"These are: {', '.join(sorted(self._by_uid)[:10])}."
        else:
            advice = "Start one with `xinf launch`."
        raise NotFoundError(
            f"No model {uid!r:.260} is running. {advice}", param="model", code="model_not_found"
        )

    def check_free(self, uid: str) -> None:
        if uid in self._by_uid:
            raise ConflictError(
                f"The uid {uid!r} is taken. Terminate that model, or choose another model_uid.",
                param="model_uid",
            )
        for base in self._by_uid.values():
            if any(uid == f"{base.uid}:{name}" for name in base.launch.adapters):
                raise ConflictError(
                    f"{uid!r} names an adapter of {base.uid!r}. Choose another model_uid.",
                    param="model_uid",
                )

    def add(self, deployment: Deployment) -> None:
        self.check_free(deployment.uid)
        self._save(deployment)
        self._failures.pop(deployment.uid, None)
        self._admit(deployment)

    def amend(self, deployment: Deployment, **changes: Any) -> None:
        """Change fields as a user has asked."""
        self._save(replace(deployment, **changes))
        for name, value in changes.items():
            setattr(deployment, name, value)

    def update(self, deployment: Deployment, **changes: Any) -> None:
        """Change fields that are kept on disk, and that could be found out again."""
        if deployment.ending is None:
            for name, value in changes.items():
                setattr(deployment, name, value)
            uid, document = deployment.uid, deployment.to_json()
            write = partial(self._store.put, "launches", uid, document, sync=False)
            self._backlog.add(("launches", uid), write)

    def withdraw(self, deployment: Deployment, reason: XinfError, is_failure: bool) -> None:
        """Free its uid. The loop then finds replicas that nobody wants."""
        if deployment.ending is None:
            self._store.delete("launches", deployment.uid)
            self._backlog.discard(("launches", deployment.uid))
            self._end(deployment, reason, is_failure)

    def fail(self, deployment: Deployment, reason: XinfError) -> None:
        """Withdraw a launch that came to nothing, whether or not the disk can be written."""
        if deployment.ending is None:
            uid = deployment.uid
            self._backlog.add(("launches", uid), partial(self._store.delete, "launches", uid))
            self._end(deployment, reason, is_failure=True)

    def discard_unrestored(self, uid: str) -> bool:
        """Forget a saved launch that could not be restored. False if `uid` is not one."""
        if uid not in self._failures or self._failures[uid][0] is not None:
            return False
        self._store.delete("launches", uid)
        del self._failures[uid]
        return True

    def _save(self, deployment: Deployment) -> None:
        self._store.put("launches", deployment.uid, deployment.to_json())
        self._backlog.discard(("launches", deployment.uid))

    def _end(self, deployment: Deployment, reason: XinfError, is_failure: bool) -> None:
        del self._by_uid[deployment.uid]
        deployment.ending, deployment.ready = reason, []
        if is_failure:
            self._failures[deployment.uid] = deployment, reason
            if len(self._failures) > _MAX_FAILURES_KEPT:
                del self._failures[next(iter(self._failures))]

    def _admit(self, deployment: Deployment) -> None:
        now = self._clock()
        deployment.wanted_since = deployment.last_used = deployment.last_placed = now
        self._by_uid[deployment.uid] = deployment
