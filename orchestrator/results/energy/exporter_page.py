"""Parses the Prometheus pages of power exporters."""

import math
import re
from collections.abc import Iterator
from typing import NamedTuple

from orchestrator.model.instruments import ExporterMapping

_LABEL = re.compile(r'(\w+)="((?:[^"\\]|\\.)*)"')
_CPU_METRICS = {"acpi": "cpu_power_acpi_watts", "dcgm": "cpu_power_dcgm_watts", "rapl": "cpu_power_rapl_watts"}
_MODULE_METRIC = "cpu_power_nvml_watts"
_MAX_TEMPERATURE_C = 200


class GpuPowerSample(NamedTuple):
    uuid: str
    power_w: float
    utilization_pct: float | None = None
    sm_active: float | None = None
    temperature_c: float | None = None
    extras: tuple[object, ...] = ()
    """The values of the mapping's extra metrics, then those of its extra labels."""


class SocketSample(NamedTuple):
    source: str
    socket: int
    watts_by_rail: dict[str, float]


def find_samples(page: str, metric: str | None) -> Iterator[tuple[dict[str, str], float]]:
    """Yield the labels and the value of each finite sample of `metric`."""
    for label_text, text in re.findall(rf"(?m)^{re.escape(metric)}\{{(.*)\}} +(\S+)", page) if metric else ():
        try:
            value = float(text)
        except ValueError:
            continue
        if math.isfinite(value):
            yield dict(_LABEL.findall(label_text)), value


def parse_gpu_page(page: str, mapping: ExporterMapping) -> dict[str, GpuPowerSample]:
    """Return the samples by the exporter's GPU index. A value outside its range is an exporter's "no reading"."""

    def index_samples(metric: str | None, maximum: float = math.inf) -> dict[str, tuple[dict[str, str], float]]:
        return {
            labels[mapping.index_label]: (labels, value)
            for labels, value in find_samples(page, metric)
            if mapping.index_label in labels and 0 <= value <= maximum
            # The parts of a GPU, such as MIG instances, share one board's power draw.
            if not any(labels.get(name) for name in mapping.instance_labels)
        }

    columns = [
        index_samples(mapping.utilization_metric, 100),
        index_samples(mapping.sm_active_metric, 1),
        index_samples(mapping.temperature_metric, _MAX_TEMPERATURE_C),
        *map(index_samples, mapping.extra_metrics),
    ]
    samples = {}
    for index, (labels, watts) in index_samples(mapping.power_metric).items():
        if watts and (uuid := labels.get(mapping.identity_label)):
            utilization, sm_active, temperature, *extras = (
                column[index][1] if index in column else None for column in columns
            )
            extra_values = (*extras, *map(labels.get, mapping.extra_labels))
            samples[index] = GpuPowerSample(uuid, watts, utilization, sm_active, temperature, extra_values)
    return samples


def parse_cpu_page(page: str) -> list[SocketSample]:
    sockets: dict[tuple[str, int], dict[str, float]] = {}
    for source, metric in _CPU_METRICS.items():
        for labels, watts in find_samples(page, metric):
            if watts > 0 and labels.get("socket", "").isdecimal():
                sockets.setdefault((source, int(labels["socket"])), {})[labels.get("type", "")] = watts
    for labels, watts in find_samples(page, _MODULE_METRIC):
        for (_, socket), rails in sockets.items():
            if watts > 0 and labels.get("socket") == str(socket):
                rails["module"] = watts
    return [SocketSample(source, socket, rails) for (source, socket), rails in sorted(sockets.items())]
