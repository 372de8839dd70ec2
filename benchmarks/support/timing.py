"""A recipe that both tools run, and when Slurm gave and took back a job's nodes."""

import re
import threading
import time
from pathlib import Path

import yaml

from benchmarks.support.srt_slurm import RECIPE_LAYER
from tests.support.jobs import merge_layers
from tests.support.lab import get_tokenizer_directory
from tests.support.wait import wait_until

_EVENT = re.compile(r"(?:Allocate|Started) JobId=(\d+) |_job_complete: JobId=(\d+) done")


def write_common_recipe(path: Path, workers: int, *layers: dict) -> Path:
    """This many prefill and decode mockers, on a node for each role, and three short points."""
    # srt-slurm gives the mocker no name, and then asks it for this one.
    role = {"nodes": 1, "workers": workers, "args": {"model-name": get_tokenizer_directory().name}}
    recipe = {
        "schema": 2,
        "name": path.stem,
        "model": {"path": str(get_tokenizer_directory()), "container": "lab", "precision": "bf16"},
        "resources": {"gpu_type": "h100", "gpus_per_node": 8},
        "dynamo": {"install": False},
        "frontend": {"type": "dynamo", "enable_multiple_frontends": False},
        "engine": {"type": "mocker", "speedup_ratio": 10},
        "roles": {"prefill": role, "decode": role},
        "benchmark": {"type": "sa-bench", "isl": 128, "osl": 32, "concurrencies": [1, 4, 16]},
    }
    path.write_text(yaml.safe_dump(merge_layers(recipe, RECIPE_LAYER, *layers)))
    return path


class AllocationClock:
    """Notes when the controller logs a job's start and its end. Slurm's own times are whole seconds."""

    def __init__(self, lab) -> None:
        self._times: dict[tuple[str, bool], float] = {}
        threading.Thread(target=self._follow, args=(lab.home / "lab/logs/controller.log",), daemon=True).start()

    def allocated_at(self, job_id: str) -> float:
        return wait_until(lambda: self._times.get((job_id, False)))

    def held_s(self, job_id: str) -> float:
        """Waits for the job's end."""
        return wait_until(lambda: self._times.get((job_id, True)), timeout_s=900) - self.allocated_at(job_id)

    def _follow(self, path: Path) -> None:
        with path.open() as log:
            while True:
                for started, ended in _EVENT.findall(log.read()):
                    self._times[started or ended, bool(ended)] = time.time()
                time.sleep(0.01)
