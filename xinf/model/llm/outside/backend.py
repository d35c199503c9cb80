"""The base of a backend that runs a real engine as a child of the model's process."""

import json
import logging
import os
import threading
import time
from abc import abstractmethod
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar

from xinf.engine.engine import EngineInfo, EngineStats
from xinf.engine.options import UNSTATED_CONTEXT_LENGTH
from xinf.engine.request import Output, Request
from xinf.errors import LaunchError, UnavailableError
from xinf.model.llm.backend import LLMBackend, TokenEngine
from xinf.model.llm.outside.address import Address, new_address
from xinf.model.llm.outside.child import Child, Command
from xinf.model.llm.outside.dialect import Dialect
from xinf.model.llm.outside.engine import OutsideEngine
from xinf.model.llm.outside.options import check_not_reserved, parse_options
from xinf.model.memory import Architecture, Demand, Footprint, Grant
from xinf.model.spec import ModelSpec

logger = logging.getLogger(__name__)

_USEFUL_CONTEXT = 2048  # a context that nobody asked for may shrink to this
_LAST_WORDS_SECONDS = 1  # in which the requests in flight get their errors


@dataclass(frozen=True, slots=True)
class Plan:
    """All that is settled before the engine starts."""

    spec: ModelSpec
    path: Path
    cache_dir: Path
    grant: Grant
    address: Address
    config: Mapping[str, Any]  # in the terms of transformers' config.json
    context_length: int
    kv_tokens: int  # that the grant has room for: at least one context


class OutsideBackend(LLMBackend):
    """A subclass gives `why_not`, `installation`, `command` and `dialect`."""

    aliases: ClassVar[Mapping[str, str]] = {}  # other names for its options
    defaults: ClassVar[Mapping[str, Any]] = {}  # of the common options, where its own differ
    reserved: ClassVar[frozenset[str]] = frozenset()  # its options that a launch may not set
    health_route: ClassVar[str] = "/health"
    process_bytes: ClassVar[int] = 2**30  # what it takes beside the weights and the KV cache

    def __init__(self, options: Mapping[str, Any]) -> None:
        self.options = parse_options(options, self.aliases, self.defaults)
        self.device = self.options.device
        self.trust_remote_code = self.options.trust_remote_code
        check_not_reserved(self.options.extra, self.reserved, self.name)

    @abstractmethod
    def command(self, plan: Plan) -> Command: ...

    @abstractmethod
    def dialect(self, plan: Plan, child: Child) -> Dialect:
        """Called once the child is healthy, so it can be asked what it has loaded."""

    def read_config(self, path: Path) -> Mapping[str, Any]:
        config: Mapping[str, Any] = json.loads((path / "config.json").read_bytes())
        return config

    def max_running(self, plan: Plan) -> int:
        """How many requests the child is given at once."""
        return self.options.max_num_seqs

    def bytes_per_value(self, model: Architecture, device_kind: str) -> tuple[int, int]:
        """Of a weight and of a KV value, once loaded."""
        return model.bytes_per_value, model.bytes_per_value

    def footprint(self, config: Mapping[str, Any], weight_bytes: int) -> Footprint:
        model, options = Architecture.from_config(config), self.options
        context = options.context_length or model.context_length or UNSTATED_CONTEXT_LENGTH
        least = options.kv_cache_tokens or options.context_length or min(context, _USEFUL_CONTEXT)
        most = options.kv_cache_tokens or options.max_num_seqs * context

        def demand(device_kind: str) -> Demand:
            per_weight, per_kv_value = self.bytes_per_value(model, device_kind)
            per_token = model.kv_values_per_token * per_kv_value
            return Demand(
                fixed_bytes=self.process_bytes + weight_bytes * per_weight // model.bytes_per_value,
                min_kv_bytes=least * per_token,
                max_kv_bytes=most * per_token,
                kv_bytes_per_token=per_token,
                context_length=context,
            )

        return Footprint(cpu=demand("cpu"), accelerator=demand("cuda"))

    def load(self, spec: ModelSpec, path: Path, cache_dir: Path, grant: Grant) -> TokenEngine:
        plan = self._plan(spec, path, cache_dir, grant)
        child = Child(self.name, self.command(plan), plan.address)
        engine: TokenEngine
        if grant.node is not None and grant.node.rank > 0:
            summary = f"{self.name}, node {grant.node.rank + 1} of {grant.node.count}"
            engine = _Follower(EngineInfo(plan.context_length, 0, grant.device_kind, summary))
        else:
            try:
                child.wait_until_healthy(self.health_route)
                limits = self.max_running(plan), self.options.max_queued_requests
                engine = OutsideEngine(child, self.dialect(plan, child), *limits)
                engine.warm_up()
            except BaseException:
                child.kill()
                raise
        threading.Thread(target=_exit_after, args=(child,), daemon=True).start()
        return engine

    def _plan(self, spec: ModelSpec, path: Path, cache_dir: Path, grant: Grant) -> Plan:
        config, options = self.read_config(path), self.options
        demand = self.footprint(config, weight_bytes=0).on(grant.device_kind)
        kv_tokens = options.max_num_seqs * demand.context_length
        if demand.kv_bytes_per_token:
            kv_bytes = grant.kv_bytes * (grant.node.count if grant.node else 1)
            kv_tokens = min(kv_tokens, kv_bytes // demand.kv_bytes_per_token)
        kv_tokens = options.kv_cache_tokens or kv_tokens
        context = options.context_length or min(demand.context_length, kv_tokens)
        if not 0 < context <= kv_tokens:
            raise LaunchError(
                f"The KV cache has room for {kv_tokens} tokens, which is less than a context of "
                f"{context}. Lower --context-length, or raise --kv-cache-tokens."
            )
        return Plan(spec, path, cache_dir, grant, new_address(), config, context, kv_tokens)


@dataclass(frozen=True, slots=True)
class _Follower:
    """A node of rank above 0. Its child takes orders from the first node's, and none from us."""

    info: EngineInfo

    def start(self, emit: Callable[[list[Output]], None]) -> None:
        pass

    def submit(self, request: Request) -> None:
        raise UnavailableError("Only the first node of a replica takes requests.")

    def abort(self, request_id: str) -> None:
        pass

    def stats(self) -> EngineStats:
        return EngineStats(*(0,) * 11)


def _exit_after(child: Child) -> None:
    """A replica without its engine is of no use, and its exit is what has it restarted."""
    child.wait()
    time.sleep(_LAST_WORDS_SECONDS)
    logger.error(child.explain("ended").partition("\n")[0])
    os._exit(1)
