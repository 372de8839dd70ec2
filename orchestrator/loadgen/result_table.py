"""Formats a point's result for the terminal and the log."""

from collections.abc import Mapping
from typing import Any

_STATISTICS = ("mean", "median", "p90", "p99")


def format_metrics(concurrency: int, metrics: Mapping[str, Any]) -> str:
    def format_metric(name: str) -> str:
        if metrics.get(name) is None:
            return "-"
        interval = metrics.get("confidence_95", {}).get(name)
        return f"{metrics[name]:.2f}" + ("" if interval is None else f" ± {interval:.2f}")

    cached = metrics.get("cached_share")
    cells = [["ms", *_STATISTICS]] + [
        [name.upper(), *(format_metric(f"{each}_{name}_ms") for each in _STATISTICS)]
        for name in ("ttft", "tpot", "itl", "e2el")
    ]
    width = 2 + max(len(cell) for row in cells for cell in row)
    lines = [
        f"concurrency {concurrency}: {metrics['completed']:g} of {metrics['num_prompts']:g} requests "
        f"in {metrics['duration']:.2f} s",
        f"  tokens/s  {format_metric('output_throughput')} output, {format_metric('total_token_throughput')} total",
        f"  cached    {'not reported' if cached is None else f'{cached:.1%} of the prompt tokens'}",
        f"  client    {metrics['client_processes']:g} x {metrics['client_cpu_share']:.0%} of a core, "
        f"p99 lag {metrics['client_lag_p99_ms']:.1f} ms",
        *(f"  {name:6}" + "".join(cell.rjust(width) for cell in row) for name, *row in cells),
    ]
    return "\n".join(lines)


def format_result(result: Mapping[str, Any]) -> str:
    lines = [format_metrics(result["max_concurrency"], result)] if result.get("completed") else []
    lines += [f"  note      {note}" for note in result["notes"]]
    lines += [f"  INVALID   {reason}" for reason in result["reasons"]] or ["  valid"]
    return "\n".join(lines) + "\n"
