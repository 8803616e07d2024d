"""The server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.trainer.bundles.follower import Follower
from jagline.trainer.bundles.model import LoadedModel

_LATENCY_BUCKETS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)
_BATCH_SIZE_BUCKETS = tuple(2**power for power in range(9))


class ServerMetrics(Collector):
    """Counts requests as they are answered, and reads the model's state whenever Prometheus asks."""

    def __init__(self, follower: Follower[LoadedModel]) -> None:
        registry = CollectorRegistry()
        self.registry = registry
        self._follower = follower
        self._ids: dict[str, IdCounts] = {}
        self._requests = Counter("jagline_requests", "Scoring requests.", ["path", "status"], registry=registry)
        self._seconds = Histogram(
            "jagline_request_seconds",
            "Latency of answered requests.",
            ["path"],
            buckets=_LATENCY_BUCKETS,
            registry=registry,
        )
        self._rows = Counter("jagline_rows", "Rows scored.", registry=registry)
        self._events = Counter("jagline_events", "Events that the state has gained.", registry=registry)
        self._batches = Histogram(
            "jagline_batch_requests", "Requests per micro-batch.", buckets=_BATCH_SIZE_BUCKETS, registry=registry
        )
        registry.register(self)

    def answered(self, path: str, status: int, seconds: float) -> None:
        self._requests.labels(path, status).inc()
        if status == 200:
            self._seconds.labels(path).observe(seconds)

    def stored(self, events: int) -> None:
        self._events.inc(events)

    def scored(self, rows: int, requests: int, counts: dict[str, IdCounts]) -> None:
        self._rows.inc(rows)
        self._batches.observe(requests)
        add_counts(self._ids, counts)

    def collect(self) -> Iterator[Metric]:
        ids = CounterMetricFamily("jagline_ids", "IDs looked up.", labels=["table"])
        unseen = CounterMetricFamily("jagline_unseen_ids", "IDs with no row of their own.", labels=["table"])
        tallies = dict(self._ids)  # a copy, since the model's thread may add a table
        for table, tally in tallies.items():
            ids.add_metric([table], tally.ids)
            unseen.add_metric([table], tally.unseen)
        all_ids = sum(tally.ids for tally in tallies.values())
        share = sum(tally.unseen for tally in tallies.values()) / max(all_ids, 1)
        follower = self._follower
        yield from (ids, unseen)
        yield GaugeMetricFamily("jagline_unseen_id_share", "Unseen IDs over all IDs, since the start.", share)
        yield GaugeMetricFamily("jagline_model_step", "The training step being served.", follower.model.step)
        yield GaugeMetricFamily("jagline_model_stale", "1 while an update is refused.", bool(follower.problem))
        yield CounterMetricFamily("jagline_updates_applied", "Bases and deltas taken.", follower.applied)
        yield CounterMetricFamily("jagline_updates_refused", "Bases and deltas refused.", follower.refused)
