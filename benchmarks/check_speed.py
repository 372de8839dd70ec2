"""Times `slurmserve check` beside `slurmserve plan`, as whole processes with warm caches.

    python benchmarks/check_speed.py [RUNS [RECIPE...]]

Every kind of rule has its facts: a real Slurm, a model of 160 shards, and the mocker's parser.
"""

import json
import struct
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from tests.support.lab import LabUnderTest, start_lab
from tests.support.shared import CHECKOUT

SHARDS, TENSORS = 160, 500


def write_model(directory: Path) -> None:
    (directory / "config.json").write_text(json.dumps({"num_attention_heads": 128}))
    index = {}
    for number in range(SHARDS):
        name = f"model-{number + 1:05}-of-{SHARDS:05}.safetensors"
        tensors = {f"layers.{number}.experts.{n}.weight": {"data_offsets": [n, n + 1]} for n in range(TENSORS)}
        header = json.dumps(tensors).encode()
        (directory / name).write_bytes(struct.pack("<Q", len(header)) + header + bytes(TENSORS))
        index |= dict.fromkeys(tensors, name)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": index}))


def compare_check_with_plan(lab: LabUnderTest, name: str, arguments: list[object], runs: int) -> None:
    def time_command(command: str) -> float:
        start = time.perf_counter()
        # A recipe that is meant for another cluster has findings here.
        lab.run_cli(command, *arguments, check=command == "plan")
        return time.perf_counter() - start

    time_command("plan")
    cold = time_command("check")
    # In turns, so that a change in the machine's load falls on both.
    plan, check = map(median, zip(*((time_command("plan"), time_command("check")) for _ in range(runs)), strict=True))
    print(f"{name}: plan {plan:.3f} s; check {check:.3f} s, {check / plan:.2f}x; the first check {cold:.2f} s")


def main() -> None:
    runs = int(sys.argv[1]) if len(sys.argv) > 1 else 20
    with tempfile.TemporaryDirectory() as model, start_lab(2) as lab:
        write_model(Path(model))
        arguments = [CHECKOUT / "topologies/lab-disagg.yaml", "--cluster", "lab"]
        arguments += ["--set", f"model.path={model}", "--set", "roles.decode.args.block-size=16"]

        compare_check_with_plan(lab, "the lab's recipe", arguments, runs)
        for recipe in sys.argv[2:]:
            compare_check_with_plan(lab, recipe, [recipe, "--cluster", "lab", "--set", f"model.path={model}"], runs)


if __name__ == "__main__":
    main()
