"""Writes manifest.json in the format of srt-slurm's power directory."""

import os
import time
from collections.abc import Sequence
from typing import Any
from urllib.parse import urlsplit

from orchestrator import __version__
from orchestrator.gpu.vendor import PowerSource
from orchestrator.host.source_commit import get_source_commit
from orchestrator.model.instruments import PowerExporterSpec, PowerSpec
from orchestrator.results.energy.window_audit import WindowKey, audit_windows
from orchestrator.results.energy.window_files import CLOCK_SOURCE
from orchestrator.results.json_files import write_json
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.observers.power_sampler import PowerSampler

# Readers of the manifest recognize its format by this producer, whichever exporter was read.
_EXPORTER_PRODUCER = "srt-slurm.dcgm-power"


def list_expected_windows(context: BenchmarkContext, power: PowerSpec) -> list[WindowKey]:
    """Return the windows that a custom command has to write. Other benchmarks get one for each result."""
    type_name = context.plan.benchmark.type
    return [(type_name, concurrency) for concurrency in power.concurrencies if type_name == "custom"]


def write_manifest(
    context: BenchmarkContext,
    sampler: PowerSampler,
    power: PowerSpec,
    skewed_hosts: Sequence[str],
    *,
    is_complete: bool,
) -> None:
    """`skewed_hosts` have a clock that differs from the supervisor's."""
    exporter, expected_windows = power.exporter, list_expected_windows(context, power)
    audit = audit_windows(sampler.directory, context.log_directory, sampler.series, expected_windows, sampler.max_gap_s)
    observed = {key: series for key, series in sorted(sampler.series.items()) if series.times}
    uuids = [uuid for series in observed.values() for uuid in series.uuids]
    conditions = {
        "expected_device_missing": len(observed) < len(sampler.series),
        "gpu_uuid_changed": not len(uuids) == len(set(uuids)) == len(observed),
        "conflicting_worker_roles": any(
            len({assignment["worker_role"] for assignment in assignments}) > 1
            for assignments in sampler.assignments.values()
        ),
        "measurement_window_missing": not audit.window_validations,
        "clock_sync_unverified": skewed_hosts,
        "collector_interrupted": not is_complete,
    }
    reasons = [code for each in (*audit.window_validations, *audit.artifact_errors) for code in each["reason_codes"]]
    reasons += [code for code, applies in conditions.items() if applies]
    source = context.gpu_vendor.power_source
    if exporter:
        source = PowerSource(_EXPORTER_PRODUCER, exporter.mapping.power_metric, exporter.mapping.power_scope)
    manifest = {
        "schema_version": 1,
        **source._asdict(),
        "producer_version": f"slurmserve {__version__}",
        "producer_git_commit": get_source_commit(),
        "unit": "W",
        "timestamp_source": CLOCK_SOURCE,
        "job_id": os.environ.get("SLURM_JOB_ID", context.spec.job),
        "run_name": context.plan.name,
        "sample_interval_seconds": power.interval_s,
        "request_timeout_seconds": power.request_timeout_s,
        "max_scrape_duration_seconds": sampler.poller.max_scrape_s,
        "required": power.required,
        "started_at_unix": min((series.times[0] for series in observed.values()), default=time.time()),
        "stopped_at_unix": time.time(),
        "status": "complete" if is_complete else "incomplete",
        "publication_valid": not reasons,
        "clock_sync_failures": skewed_hosts,
        "dcgm_exporter": exporter and _describe_exporter(exporter),
        "expected_devices": [
            {"hostname": host, "gpu_index": gpu, "assignments": assignments}
            for (host, gpu), assignments in sorted(sampler.assignments.items())
        ],
        "observed_devices": [
            {
                "hostname": host,
                "gpu_index": gpu,
                "gpu_uuids": list(series.uuids),
                "first_sample_time_unix": series.times[0],
                "last_sample_time_unix": series.times[-1],
            }
            for (host, gpu), series in observed.items()
        ],
        "expected_windows": [
            {key: each[key] for key in ("benchmark_type", "concurrency")} for each in audit.window_validations
        ],
        "scrape_count": sampler.poller.scrape_count,
        "sample_row_count": sum(len(series.times) for series in observed.values()),
        "window_validations": audit.window_validations,
        "artifact_errors": audit.artifact_errors,
        "reason_codes": list(dict.fromkeys(reasons)),
    }
    write_json(sampler.directory / "manifest.json", manifest)


def _describe_exporter(exporter: PowerExporterSpec) -> dict[str, Any]:
    port = urlsplit(exporter.urls[0][1]).port
    return {
        "container_image_resolved": exporter.image,
        "container_image_sha256": None,
        "port": port,
        "command": exporter.command.replace("{port}", str(port)),
    }
