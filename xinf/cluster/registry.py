"""The model families that can be launched by name: the catalog's, and those that users add."""

import logging
from collections.abc import Mapping
from difflib import get_close_matches

from xinf.cluster.roster import abridged
from xinf.cluster.store import Store
from xinf.errors import ConflictError, InvalidRequestError, LaunchError, NotFoundError
from xinf.model.catalog import builtin_families, parse_families
from xinf.model.family import Family, LLMFamily
from xinf.model.llm.parsing.format import choose_format
from xinf.protocol.management import ModelType

logger = logging.getLogger(__name__)


class Registry:
    """Names ignore case. A launch keeps its own copy of a spec, so it outlives its family."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._registered: dict[str, Family] = {}
        for name, document in store.read("registrations").items():
            try:
                [self._registered[name]] = parse_families(document)
            except InvalidRequestError as error:
                logger.error("The saved registration of %r cannot be restored: %s", name, error)

    @property
    def families(self) -> Mapping[str, Family]:
        """A registered family keeps its name if a later release builds in one like it."""
        return {**builtin_families(), **self._registered}

    def is_builtin(self, name: str) -> bool:
        return name.lower() not in self._registered

    def find(self, name: str, kind: ModelType = "LLM") -> Family:
        if family := self.families.get(name.lower()):
            if family.kind == kind:
                return family
            raise NotFoundError(
                f"The family {family.model_name} has the type {family.kind}, not {kind}.",
                param="model_type",
            )
        near = get_close_matches(name.lower()[:200], self.families)
        hint = f"The nearest are {', '.join(near)}." if near else "See `xinf registrations`."
        raise NotFoundError(f"No model family is named {name!r:.260}. {hint}")

    def names_by_repo(self) -> dict[str, str]:
        """For each hub id, a family that lists it."""
        families = reversed(list(self.families.values()))  # so that a built-in one wins
        return {each.id: f.model_name for f in families for each in f.variants if each.id}

    def check(self, document: str, kind: ModelType | None) -> list[Family]:
        """What `register` would add, or its refusal. Without a `kind`, their fields decide."""
        families, known = parse_families(document, kind), self.families
        if taken := [repr(f.model_name) for f in families if f.model_name.lower() in known]:
            raise ConflictError(
                f"A model family is already named {abridged(taken, ', ')}, so nothing was "
                "registered. Choose another name, or unregister that one if it is not built in.",
                param="model.model_name",
            )
        for family in families:
            if isinstance(family, LLMFamily):
                _check_tool_parser(family)
        return families

    def register(
        self, document: str, persist: bool, kind: ModelType | None = "LLM"
    ) -> list[Family]:
        """All the families in the document, or none of them."""
        added = {each.model_name.lower(): each for each in self.check(document, kind)}
        if persist:
            rows = {name: f.model_dump_json(exclude_defaults=True) for name, f in added.items()}
            self._store.replace("registrations", self._store.read("registrations") | rows)
        self._registered |= added
        if left_out := sorted({each for family in added.values() for each in family.left_out()}):
            logger.warning("Registered without what xinf does not use: %s", ", ".join(left_out))
        return list(added.values())

    def unregister(self, name: str, kind: ModelType = "LLM") -> None:
        family = self.find(name, kind)
        if self.is_builtin(name):
            raise InvalidRequestError(f"{family.model_name} is built in, and cannot be removed.")
        self._store.delete("registrations", name.lower())
        del self._registered[name.lower()]


def _check_tool_parser(family: LLMFamily) -> None:
    """Now, and not at a launch when the weights have been downloaded."""
    try:
        choose_format("", family.tool_parser)
    except LaunchError as error:
        raise InvalidRequestError(
            f"{family.model_name}: {error.message}", param="model.tool_parser"
        ) from None
