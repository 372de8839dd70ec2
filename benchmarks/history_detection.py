"""The history's false-alarm and detection rates on seeded synthetic series, beside a fixed 3% threshold.

    python benchmarks/history_detection.py [--trials 500]

A trial is one measure of a recipe with five points. The threshold compares each run with the previous one.
"""

import argparse
import random
import sys
from collections.abc import Callable, Sequence
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from orchestrator.cli.output import format_table
from orchestrator.report.history.shift_detection import detect_shifts

POINT_COUNT = 5
NOISE = 0.01
THRESHOLD = 0.03

type NoiseSource = Callable[[random.Random], list[float]]


def draw_independent_noise(generator: random.Random) -> list[float]:
    return [generator.gauss(0, NOISE) for _ in range(POINT_COUNT)]


def draw_shared_noise(generator: random.Random) -> list[float]:
    """All points of a run move together, as when it gets slower nodes."""
    return [generator.gauss(0, NOISE)] * POINT_COUNT


def draw_heavy_tailed_noise(generator: random.Random) -> list[float]:
    """One value in twenty has four times the standard deviation."""
    return [value * (4 if generator.random() < 0.05 else 1) for value in draw_independent_noise(generator)]


# Each scenario has the level of every run, the index of the planted change, and the noise.
SCENARIOS: dict[str, tuple[list[float], int | None, NoiseSource]] = {
    "no change, 10 runs": ([1] * 10, None, draw_independent_noise),
    "no change, 30 runs": ([1] * 30, None, draw_independent_noise),
    "no change, 30 runs, heavy tails": ([1] * 30, None, draw_heavy_tailed_noise),
    "one 20% outlier in 30 runs": ([1] * 15 + [0.8] + [1] * 14, 15, draw_independent_noise),
    **{
        f"{percent}% step after 15 of 30 runs": ([1] * 15 + [1 - percent / 100] * 15, 15, draw_shared_noise)
        for percent in (2, 3, 5, 10)
    },
    **{
        f"{percent}% step after 5 of 7 runs": ([1] * 5 + [1 - percent / 100] * 2, 5, draw_shared_noise)
        for percent in (10, 20)
    },
    "20% step after 2 of 10 runs": ([1] * 2 + [0.8] * 8, 2, draw_shared_noise),
    "10% in the latest of 16 runs": ([1] * 15 + [0.9], 15, draw_shared_noise),
}


def run_trial(levels: Sequence[float], planted: int | None, draw_noise: NoiseSource, seed: int) -> list[bool]:
    generator = random.Random(seed)
    runs = [[level * (1 + noise) for noise in draw_noise(generator)] for level in levels]
    shifts, exceeds_threshold = set[tuple[int, str]](), False
    for values in set(zip(*runs, strict=True)):
        analysis = detect_shifts(values, [0.0] * len(values), point_count=POINT_COUNT)
        shifts.update((shift.index, shift.kind) for shift in analysis.shifts)
        exceeds_threshold |= any(
            abs(values[index] / values[index - 1] - 1) > THRESHOLD
            for index in range(1, len(values))
            if index != planted
        )
    return [
        (planted, "step") in shifts,
        (planted, "outlier") in shifts or (planted, "unconfirmed") in shifts,
        any(index != planted and kind != "outlier" for index, kind in shifts),
        exceeds_threshold,
    ]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--trials", type=int, default=500)
    trial_count = parser.parse_args().trials
    rows = []
    for name, scenario in SCENARIOS.items():
        outcomes = zip(*(run_trial(*scenario, seed) for seed in range(trial_count)), strict=True)
        rows.append((name, *(f"{sum(column) / trial_count:.1%}" for column in outcomes)))
    header = ("SERIES", "STEP THERE", "OUTLIER/UNCONFIRMED THERE", "ALARM ELSEWHERE", "THRESHOLD'S ALARM ELSEWHERE")
    print(format_table(header, rows))


if __name__ == "__main__":
    main()
