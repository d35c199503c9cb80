"""The model families that can be launched by name: the catalog's, and those that users add."""

import logging
from collections.abc import Mapping

from xinf.cluster.store import Store
from xinf.errors import ConflictError, InvalidRequestError, NotFoundError
from xinf.model.catalog import Family, builtin_families, parse_family

logger = logging.getLogger(__name__)


class Registry:
    """Names ignore case. A launch keeps its own copy of a spec, so it outlives its family."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._registered: dict[str, Family] = {}
        for name, document in store.read("registrations").items():
            try:
                self._registered[name] = parse_family(document)
            except InvalidRequestError as error:
                logger.error("The saved registration of %r cannot be restored: %s", name, error)

    @property
    def families(self) -> Mapping[str, Family]:
        return {**builtin_families(), **self._registered}

    def is_builtin(self, name: str) -> bool:
        return name.lower() not in self._registered

    def find(self, name: str) -> Family:
        if family := self.families.get(name.lower()):
            return family
        raise NotFoundError(
            f"No model family is named {name!r:.260}. There are {', '.join(sorted(self.families))}."
        )

    def register(self, document: str, persist: bool) -> None:
        family = parse_family(document)
        name = family.model_name.lower()
        if name in self.families:
            raise ConflictError(
                f"A model family is already named {family.model_name!r}. Choose another name, or "
                "unregister that one if it is not built in.",
                param="model.model_name",
            )
        if persist:
            self._store.put("registrations", name, family.model_dump_json())
        self._registered[name] = family

    def unregister(self, name: str) -> None:
        family = self.find(name)
        if self.is_builtin(name):
            raise InvalidRequestError(f"{family.model_name} is built in, and cannot be removed.")
        self._store.delete("registrations", name.lower())
        del self._registered[name.lower()]
