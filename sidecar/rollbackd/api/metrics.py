"""Prometheus metrics. Those that alerts rest on come from the journal, so they outlive the pod."""

from collections import Counter
from collections.abc import Callable, Iterator

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from rollbackd.journal.records import Failure, Restart
from rollbackd.journal.writer import Journal
from rollbackd.protocol.status import Status


class Metrics(Collector):
    def __init__(self, journal: Journal, status: Callable[[], Status]) -> None:
        self.checkpoint_failures = 0
        self.upkeep_failures = 0
        self._journal, self._status = journal, status

    def collect(self) -> Iterator[Metric]:
        status = self._status()

        def metric(name: str, meaning: str, value: float) -> Metric:
            kind = CounterMetricFamily if name.endswith("_total") else GaugeMetricFamily
            family = kind(f"rollbackd_{name}", meaning, labels=["agent"])
            family.add_metric([status.agent], value)
            return family

        yield metric("ready", "1 if the agent is ready.", status.ready)
        yield metric("store_up", "1 if the store answered when last asked.", status.store_error is None)
        yield metric(
            "checkpoint_failures_total", "Checkpoints that this sidecar could not take.", self.checkpoint_failures
        )
        yield metric("upkeep_failures_total", "Prunes and scrubs that failed.", self.upkeep_failures)
        if not status.history_known:
            return
        history, queued = self._journal.history, list(self._journal.queued)
        newest, good = history.checkpoints.get(history.newest), status.last_good
        unsaved = sum(isinstance(record, Failure) and record.checkpoint is None for record in queued)
        yield metric(
            "stored_bytes", "The size of the agent's packs.", sum(p.size for p in list(history.packs.values()))
        )
        yield metric("damaged_packs", "Packs that were found damaged.", len(history.damaged_packs))
        yield metric(
            "last_checkpoint_instant",
            "0 if the last checkpoint is per-file.",
            not newest or newest.consistency == "instant",
        )
        yield metric("held", "1 while the agent is held.", status.held)
        yield metric("damaged_checkpoints", "Checkpoints that were found damaged.", len(history.damaged))
        yield metric(
            "unsaved_failures_total", "Failures whose state could not be saved.", history.unsaved_failures + unsaved
        )
        for name, seconds in (
            ("checkpoint", newest.time if newest else 0),
            ("good_checkpoint", good.time.timestamp() if good else 0),
            ("rollback", history.last_rollback or 0),
        ):
            yield metric(
                f"last_{name}_timestamp_seconds", f"When the last {name.replace('_', ' ')} was, or 0.", seconds
            )

        recoveries = CounterMetricFamily(
            "rollbackd_recoveries_total", "Restarts and restores carried out.", labels=["agent", "cause", "action"]
        )
        counts = Counter(history.recoveries) + Counter((r.cause, r.action) for r in queued if isinstance(r, Restart))
        for (cause, action), count in sorted(counts.items()):
            recoveries.add_metric([status.agent, cause, action], count)
        yield recoveries
