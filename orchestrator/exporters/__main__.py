"""Runs one exporter: `python -m orchestrator.exporters NAME --port PORT`."""

import argparse
import sys
from pathlib import Path

from orchestrator.exporters.metrics_server import serve_metrics
lazy from orchestrator.exporters import cpu_power, node_metrics, otlp_receiver, process_metrics


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m orchestrator.exporters")
    parser.add_argument("name", choices=("cpu-power", "node-exporter", "process-exporter", "otel-collector"))
    parser.add_argument("--port", type=int, required=True)
    parser.add_argument("--sysfs", type=Path, default=Path("/sys"), help="the mount point of sysfs")
    parser.add_argument("--source", choices=("acpi", "dcgm", "rapl"), default="acpi", help="cpu-power: the sensors")
    parser.add_argument("--interval", type=float, default=1.0, help="cpu-power: the seconds between readings")
    parser.add_argument("--directory", type=Path, default=Path(), help="otel-collector: the output directory")
    parser.add_argument("--binary", help="otel-collector: the OpenTelemetry Collector to run, if it exists")
    options = parser.parse_args()
    match options.name:
        case "cpu-power":
            try:
                poller = cpu_power.start_poller(options.source, options.sysfs, options.interval)
            except cpu_power.SensorError as error:
                sys.exit(f"CPU power is not sampled: {error}")
            serve_metrics(options.port, poller.get_lines)
        case "node-exporter":
            serve_metrics(options.port, lambda: node_metrics.read_node_metrics(Path("/proc"), options.sysfs))
        case "process-exporter":
            serve_metrics(options.port, process_metrics.ProcessGroups().read_metrics)
        case "otel-collector":
            otlp_receiver.run_collector(options.port, options.directory, options.binary)


main()
