"""Samples the power of the NVSwitches into nvswitch_samples.csv, in srt-slurm's format."""

from collections import Counter
from contextlib import AbstractAsyncContextManager, nullcontext

from orchestrator.model.instruments import PowerSpec
from orchestrator.results.energy.exporter_page import find_samples
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.observers.base import fetch_page
from orchestrator.supervisor.benchmark.observers.sampling import NodePoller, SampleFile

_RAILS = ("vdd", "dvdd", "hvdd")
_COLUMNS = ("schema_version", "timestamp_unix", "scrape_seq", "hostname", "switch", "gpu_model")


def _parse_switches(page: str) -> dict[str, dict[str, float]]:
    """Return each switch's watts by rail. Some exporters repeat one label, so a repeat is named `<label>#<n>`."""
    switches: dict[str, dict[str, float]] = {}
    for rail in _RAILS:
        metric, repeats = f"DCGM_FI_DEV_NVSWITCH_POWER_{rail.upper()}", Counter[str]()
        for labels, watts in (*find_samples(page, metric), *find_samples(page, f"{metric}_WATTS")):
            label = labels.get("nvswitch", "")
            # A rail that the switch lacks reads 0 W.
            if label and watts > 0:
                switches.setdefault(f"{label}#{repeats[label]}" if repeats[label] else label, {})[rail] = watts
            repeats[label] += 1
    return switches


def sample_switches(context: BenchmarkContext, power: PowerSpec) -> AbstractAsyncContextManager[None]:
    urls, path = dict(power.nvswitch_urls), context.log_directory / power.directory / "nvswitch_samples.csv"
    samples = SampleFile(path, (*_COLUMNS, *(f"{rail}_w" for rail in _RAILS)))

    async def sample_node(node: int, timestamp: float, sequence: int) -> bool:
        page = await fetch_page(context, urls[node], timeout=power.request_timeout_s) or ""
        model = next((labels.get("modelName") for labels, _ in find_samples(page, "DCGM_FI_DEV_GPU_TEMP")), None)
        for switch, rails in _parse_switches(page).items():
            samples.add_row(1, timestamp, sequence, context.hosts[node], switch, model, *map(rails.get, _RAILS))
        return True

    return NodePoller(urls, power.interval_s, sample_node).poll_nodes(samples) if urls else nullcontext()
