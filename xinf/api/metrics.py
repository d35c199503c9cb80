"""Prometheus metrics, put together at each scrape. Nothing here runs for a request or a token."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from itertools import accumulate
from typing import TypeVar, get_args

from prometheus_client import Metric, generate_latest
from prometheus_client.core import CounterMetricFamily as Counter
from prometheus_client.core import GaugeMetricFamily as Gauge
from prometheus_client.core import HistogramMetricFamily
from prometheus_client.registry import Collector

from xinf.api.ledger import Ledger, ModelTotals
from xinf.cluster.gateway import Gateway
from xinf.cluster.supervisor import ClusterStatus, ModelStatus
from xinf.engine.engine import EngineStats
from xinf.engine.request import FinishReason
from xinf.model.llm.latency import BOUNDS, Histogram

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_T = TypeVar("_T")
_Table = tuple[tuple[type[Counter | Gauge], str, str, Callable[[_T], float]], ...]

_OF_MODELS: _Table[ModelStatus] = (
    (Gauge, "replicas_wanted", "None while it sleeps.", lambda m: m.replicas_wanted),
    (Gauge, "replicas_ready", "Replicas that serve.", lambda m: m.replicas_ready),
    (Counter, "restarts", "Replicas that crashed or froze.", lambda m: m.restarts),
)
_OF_TOTALS: _Table[ModelTotals] = (
    (Counter, "prompt_tokens", "Tokens of prompts.", lambda t: t.prompt_tokens),
    (Counter, "cached_prompt_tokens", "Those found in the cache.", lambda t: t.cached_tokens),
    (Counter, "completion_tokens", "Tokens of replies.", lambda t: t.completion_tokens),
)
_OF_REPLICAS: _Table[EngineStats] = (
    (Gauge, "requests_running", "Requests in the batch.", lambda s: s.running),
    (Gauge, "requests_waiting", "Requests in the queue.", lambda s: s.waiting),
    (Gauge, "kv_used_tokens", "KV held by requests.", lambda s: s.used_pages * s.page_size),
    (Gauge, "kv_cached_tokens", "KV kept for reuse.", lambda s: s.cached_pages * s.page_size),
    (Gauge, "kv_capacity_tokens", "All of the KV pool.", lambda s: s.total_pages * s.page_size),
    (Gauge, "step_seconds", "How long the present step has run.", lambda s: s.step_seconds),
    (Counter, "preemptions", "Requests put back for lack of KV.", lambda s: s.preemptions),
)


async def render(gateway: Gateway, ledger: Ledger) -> bytes:
    engines = await gateway.all_stats()
    cluster = await gateway.supervisor.status()
    ledger.keep_only([model.uid for model in cluster.models])
    return generate_latest(_Snapshot(cluster, engines, ledger))


@dataclass(frozen=True)
class _Snapshot(Collector):
    """Label values come from the supervisor's records, never from a request."""

    cluster: ClusterStatus
    engines: Mapping[tuple[str, str], EngineStats | None]
    ledger: Ledger

    def collect(self) -> Iterator[Metric]:
        models = {(model.uid,): model for model in self.cluster.models}
        totals = {(uid,): self.ledger.totals[uid] for (uid,) in models}
        engines = {labels: stats for labels, stats in self.engines.items() if stats}
        yield Gauge("xinf_workers", "Live workers.", len(self.cluster.workers))
        yield from _tabulate(_OF_MODELS, ["model"], models)
        yield from _tabulate(_OF_TOTALS, ["model"], totals)
        yield from _tabulate(_OF_REPLICAS, ["model", "replica"], engines)
        yield _histogram(
            "xinf_time_to_first_token_seconds",
            "From a request's arrival, with its time in the queue.",
            {uid: total.first_token for (uid,), total in totals.items()},
        )
        yield _histogram(
            "xinf_inter_token_latency_seconds",
            "Between a request's tokens, in the model's process.",
            {uid: total.between_tokens for (uid,), total in totals.items()},
        )

        requests = Counter("xinf_requests", "Finished requests.", labels=["model", "reason"])
        for (uid,), total in totals.items():
            for reason in get_args(FinishReason):
                requests.add_metric([uid, reason], total.requests[reason])
        yield requests
        errors = Counter("xinf_error_replies", "Refusals and failures.", labels=["status"])
        for status, count in self.ledger.errors.items():
            errors.add_metric([str(status)], count)
        yield errors


_Labels = TypeVar("_Labels", bound=tuple[str, ...])


def _tabulate(table: _Table[_T], labels: list[str], rows: Mapping[_Labels, _T]) -> Iterator[Metric]:
    for kind, name, meaning, read in table:
        family = kind(f"xinf_{name}", meaning, labels=labels)
        for values, row in rows.items():
            family.add_metric(values, read(row))
        yield family


def _histogram(name: str, meaning: str, by_uid: Mapping[str, Histogram]) -> Metric:
    family = HistogramMetricFamily(name, meaning, labels=["model"])
    bounds = [*map(str, BOUNDS), "+Inf"]
    for uid, histogram in by_uid.items():
        buckets = list(zip(bounds, accumulate(histogram.counts), strict=True))
        family.add_metric([uid], buckets, histogram.seconds)
    return family
