"""The daemon's Prometheus metrics."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import get_args

from prometheus_client import CollectorRegistry, Metric, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from orchestrator import __version__
from orchestrator.model.job import State, Stats

CONTENT_TYPE = "text/plain; version=0.0.4; charset=utf-8"

_GAUGES = {
    "allocations": "Slurm allocations that are held or pending.",
    "nodes": "Nodes that are held or pending.",
    "quarantined": "Nodes in quarantine.",
}
_COUNTERS = {
    "slurm_queries": "Queries sent to Slurm.",
    "slurm_query_failures": "Queries that Slurm did not answer.",
    "retries": "Attempts started after a failure.",
    "webhook_failures": "Webhook calls that failed.",
}


@dataclass(frozen=True, eq=False)
class _StatsCollector(Collector):
    stats: Stats

    def collect(self) -> Iterator[Metric]:
        jobs = GaugeMetricFamily("slurmserve_jobs", "Jobs in each state.", labels=["state"])
        for state in get_args(State):
            jobs.add_metric([state], self.stats.jobs.get(state, 0))
        yield jobs
        roots = GaugeMetricFamily("slurmserve_root_up", "1 while a jobs directory is served.", labels=["root"])
        for root, condition in self.stats.roots.items():
            roots.add_metric([root], condition == "ok")
        yield roots
        for name, text in _GAUGES.items():
            yield GaugeMetricFamily(f"slurmserve_{name}", text, getattr(self.stats, name))
        for name, text in _COUNTERS.items():
            yield CounterMetricFamily(f"slurmserve_{name}", text, getattr(self.stats, name))
        build = GaugeMetricFamily("slurmserve_build_info", "The running release.", labels=["version"])
        build.add_metric([__version__], 1)
        yield build


def render_metrics(stats: Stats) -> bytes:
    registry = CollectorRegistry()
    registry.register(_StatsCollector(stats))
    ProcessCollector(registry=registry)
    return generate_latest(registry)
