"""The server's Prometheus metrics."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector

from jagline.batches.encode.counts import IdCounts, add_counts
from jagline.trainer.bundles.follower import Follower
from jagline.trainer.bundles.model import LoadedModel

_SECONDS = (0.0005, 0.001, 0.002, 0.005, 0.01, 0.02, 0.05, 0.1, 0.2, 0.5, 1, 2, 5, 10)
_SIZES = tuple(2**power for power in range(9))


class ServerMetrics(Collector):
    def __init__(self, follower: Follower[LoadedModel]) -> None:
        self.registry = registry = CollectorRegistry()
        self._follower = follower
        self._ids = dict[str, IdCounts]()
        self._requests = Counter("jagline_requests", "Scoring requests.", ["path", "status"], registry=registry)
        self._seconds = Histogram(
            "jagline_request_seconds", "Latency of answered requests.", ["path"], buckets=_SECONDS, registry=registry
        )
        self._rows = Counter("jagline_rows", "Rows scored.", registry=registry)
        self._events = Counter("jagline_events", "Events that the state has gained.", registry=registry)
        self._batches = Histogram(
            "jagline_batch_requests", "Requests per micro-batch.", buckets=_SIZES, registry=registry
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
        tallies = dict(self._ids)
        for table, tally in tallies.items():
            ids.add_metric([table], tally.ids)
            unseen.add_metric([table], tally.unseen)
        share = sum(tally.unseen for tally in tallies.values()) / max(sum(tally.ids for tally in tallies.values()), 1)
        follower = self._follower
        yield from (ids, unseen)
        yield GaugeMetricFamily("jagline_unseen_id_share", "Unseen IDs over all IDs, since the start.", share)
        yield GaugeMetricFamily("jagline_model_step", "The training step being served.", follower.model.step)
        yield GaugeMetricFamily("jagline_model_stale", "1 while an update is refused.", bool(follower.problem))
        yield CounterMetricFamily("jagline_updates_applied", "Bases and deltas taken.", follower.applied)
        yield CounterMetricFamily("jagline_updates_refused", "Bases and deltas refused.", follower.refused)
