"""Samples the power of the plan's GPUs into the files of srt-slurm's power directory."""

import contextlib
import csv
from collections import defaultdict
from contextlib import AbstractAsyncContextManager

from orchestrator.model.instruments import ExporterMapping, PowerSpec
from orchestrator.results.energy.power_series import PowerSeries
from orchestrator.results.energy.window_audit import MAX_GAP_S, DeviceKey
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.observers.base import fetch_page
from orchestrator.supervisor.benchmark.observers.sampling import NodePoller, SampleFile
from orchestrator.supervisor.deployment import gpu_power

_KEY_COLUMNS = ("schema_version", "timestamp_unix", "scrape_seq", "hostname", "gpu_index", "gpu_uuid")
_SAMPLE_COLUMNS = (*_KEY_COLUMNS, "power_w", "gpu_util_pct", "sm_active", "temperature_c")
_SAMPLES_VERSION, _EXTRA_METRICS_VERSION = 3, 1
# Unless power was requested, sampling stops after this many scrapes without any reading.
_MAX_EMPTY_SCRAPES = 3


class PowerSampler:
    def __init__(self, context: BenchmarkContext, power: PowerSpec) -> None:
        self.directory = context.log_directory / power.directory
        self.max_gap_s = max(MAX_GAP_S, 1.5 * power.interval_s)
        self.assignments: dict[DeviceKey, list[gpu_power.GpuAssignment]] = defaultdict(list)
        for node, gpu, assignment in gpu_power.list_gpu_assignments(context.plan):
            self.assignments[context.hosts[node], gpu].append(assignment)
        self.series = {key: PowerSeries() for key in self.assignments}
        self.reader = gpu_power.GpuPowerReader(
            power, context.read_gpu_power, lambda url: fetch_page(context, url, timeout=power.request_timeout_s)
        )
        self._hosts, self._is_requested = context.hosts, power.is_requested
        self._gpus = gpu_power.group_gpus_by_node(context.plan)
        self.poller = NodePoller(self._gpus, power.interval_s, self._sample_node)
        mapping = power.exporter.mapping if power.exporter else ExporterMapping()
        self._samples = SampleFile(self.directory / "samples.csv", _SAMPLE_COLUMNS)
        extra_columns = (*_KEY_COLUMNS, *mapping.extra_metrics, *mapping.extra_labels)
        self._extra_metrics = SampleFile(self.directory / "extra-metrics.csv", extra_columns)
        self._load_saved_samples()

    @property
    def has_samples(self) -> bool:
        return any(series.times for series in self.series.values())

    def list_unsampled_gpus(self, since: float = 0.0) -> list[DeviceKey]:
        return [key for key, series in self.series.items() if not series.times or series.times[-1] < since]

    def sample_nodes(self) -> AbstractAsyncContextManager[None]:
        return self.poller.poll_nodes(self._samples, self._extra_metrics)

    def _load_saved_samples(self) -> None:
        """Load samples.csv, because a restarted deployment appends to the same file."""
        with contextlib.suppress(FileNotFoundError), self._samples.path.open(newline="") as file:
            for row in csv.reader(file):
                with contextlib.suppress(ValueError, KeyError):
                    _, timestamp, sequence, host, gpu, uuid, watts, *_ = row
                    self.poller.scrape_count = max(self.poller.scrape_count, int(sequence) + 1)
                    self.series[host, int(gpu)].add_sample(float(timestamp), uuid, float(watts))

    async def _sample_node(self, node: int, timestamp: float, sequence: int) -> bool:
        host, samples = self._hosts[node], await self.reader.read_node(node)
        for gpu in self._gpus[node]:
            sample = samples.get(str(gpu))
            if sample and self.series[host, gpu].add_sample(timestamp, sample.uuid, sample.power_w):
                key = (timestamp, sequence, host, gpu, sample.uuid)
                values = (sample.power_w, sample.utilization_pct, sample.sm_active, sample.temperature_c)
                self._samples.add_row(_SAMPLES_VERSION, *key, *values)
                if any(value is not None for value in sample.extras):
                    self._extra_metrics.add_row(_EXTRA_METRICS_VERSION, *key, *sample.extras)
        return sequence + 1 < _MAX_EMPTY_SCRAPES or self._is_requested or self.has_samples
