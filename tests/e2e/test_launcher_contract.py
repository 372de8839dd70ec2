"""A launcher in the manner of InferenceX's: it binds a recipe, applies it, validates the power package and cleans up.

The validator reads the files itself, and shares no code with the package's writer.
"""

import csv
import itertools
import json
import shutil
import sys
from collections import Counter, defaultdict
from pathlib import Path

import pytest
import yaml

from orchestrator import recipes
from tests.support import light_dynamo
from tests.support.jobs import RECIPE, merge_layers
from tests.support.stand_in_gpus import build_exporter_command
from tests.support.wait import wait_until

CLIENT = Path(__file__).parents[1] / "support/launcher_client.py"
MAX_SAMPLE_GAP_S = 3.0
FAMILY = {
    "base": merge_layers(RECIPE, {"benchmark": None, "policy": None})
    | {
        "telemetry": {"enabled": True, "required": True, "collect_interval_ms": 200},
        "benchmark": {
            "type": "custom",
            "command": f"{sys.executable} -I {CLIENT}",
            "concurrencies": [2],
            "env": {"PROBE_URL": "http://$SRT_FRONTEND_HOST:$SRT_FRONTEND_PORT/v1/models"},
        },
    },
    "override_single": {"roles": {"prefill": None, "decode": None, "agg": {"nodes": 1, "workers": 1, "gpus": 2}}},
    "override_multi": {},
    "override_services": {
        "roles": None,
        "engine": None,
        "frontend": {"type": "none"},
        "services": [
            {
                "name": "video",
                "nodes": 1,
                "command": [sys.executable, "-m", "http.server", "30283"],
                "readiness": {"http": {"port": 30283, "path": "/"}},
            }
        ],
        "benchmark": {"env": {"PROBE_URL": "http://$SRT_SERVICE_VIDEO_IPS:$SRT_SERVICE_VIDEO_PORT/"}},
    },
}


def launch_point(lab, checkout, selector, failed_count):
    """Return the `submitted` record and Slurm's final state."""
    (checkout / "configs").mkdir()
    (checkout / "srtctl").symlink_to(Path(sys.executable).with_name("slurmserve"))
    site = yaml.safe_load(lab.cluster_file.read_text())
    site["path"] = [light_dynamo.install(checkout / "light"), *site["path"]]
    site["default_gpu_exporter"] = {"command": build_exporter_command()}
    for key in ("jobs_dir", "configs_dir"):
        site.pop(key, None)
    (checkout / "srtslurm.yaml").write_text(yaml.safe_dump(site))

    [(_, recipe)] = recipes.generate_override_configs(FAMILY, selector)
    limits = [
        f"roles.{step.role}.srun_options.mem={len(step.gpus)}G"
        for step in recipes.resolve_recipe(recipe, {"gpus_per_node": 8}).worker_steps
    ]
    recipes.apply_overrides_to_recipe(recipe, recipes.parse_overrides(limits))
    (checkout / "recipe.yaml").write_text(yaml.safe_dump(recipe))

    arguments = ("--json", "--yes", "--file", "recipe.yaml", "--set", f"benchmark.env.FAILED={failed_count}")
    process = lab.run_command("./srtctl", "apply", *arguments, cwd=checkout, env={"SLURMSERVE_CLUSTER": ""})
    accepted, submitted = map(json.loads, process.stdout.splitlines())
    assert (accepted["status"], submitted["status"]) == ("accepted", "submitted")
    job_id = submitted["slurm_job_id"]
    assert Path(submitted["output_dir"], f"logs/sweep_{job_id}.log").exists()
    wait_until(lambda: not lab.run_command("squeue", "-h", "-j", job_id).stdout)
    return submitted, lab.run_command("squeue", "-h", "-t", "all", "-j", job_id, "-o", "%T").stdout.strip()


def validate_power_package(logs, *, producer_commit, gpu_counts):
    manifest = json.loads((logs / "power/manifest.json").read_text())
    expected_fields = {
        "schema_version": 1,
        "producer": "srt-slurm.dcgm-power",
        "producer_git_commit": producer_commit,
        "unit": "W",
        "timestamp_source": "head_node_unix_clock",
        "status": "complete",
        "publication_valid": True,
    }
    assert {key: manifest[key] for key in expected_fields} == expected_fields
    with (logs / "power/samples.csv").open() as file:
        rows = list(csv.DictReader(file))
    assert manifest["sample_row_count"] == len(rows)
    series = defaultdict(list)
    for row in rows:
        assert float(row["power_w"]) == 90
        series[row["hostname"], int(row["gpu_index"])].append(float(row["timestamp_unix"]))
    roles = {
        (device["hostname"], device["gpu_index"]): device["assignments"][0]["worker_role"]
        for device in manifest["expected_devices"]
    }
    assert (series.keys(), Counter(roles.values())) == (roles.keys(), gpu_counts)
    [window] = (json.loads(path.read_text()) for path in logs.glob("power/windows/*.json"))
    result = json.loads((logs / window["result_path"]).read_text())
    for times in series.values():
        assert times[0] <= result["benchmark_start_time_unix"] < result["benchmark_end_time_unix"] <= times[-1]
        assert all(0 < later - earlier <= MAX_SAMPLE_GAP_S for earlier, later in itertools.pairwise(times))


@pytest.mark.parametrize(
    ("selector", "gpu_counts", "failed_count", "state", "verdict"),
    [
        ("override_single", {"agg": 2}, 10, "COMPLETED", "valid"),
        ("override_multi", {"prefill": 4, "decode": 4}, 11, "FAILED", "invalid"),
        ("override_services", {"video": 8}, 0, "COMPLETED", "valid"),
    ],
)
def test_a_launcher_gets_its_result_and_power_package(
    lab, tmp_path, selector, gpu_counts, failed_count, state, verdict
):
    submitted, slurm_state = launch_point(lab, tmp_path, selector, failed_count)

    logs = Path(submitted["output_dir"], "logs")
    assert slurm_state == state, (logs / f"sweep_{submitted['slurm_job_id']}.log").read_text()
    commit = lab.run_cli("--version").stdout.split()[-1]
    validate_power_package(logs, producer_commit=commit, gpu_counts=gpu_counts)
    assert json.loads((logs / "points/custom.json").read_text())["result"]["verdict"] == verdict

    shutil.rmtree(tmp_path / "outputs")
    lab.run_cli("wait", submitted["job"], check=False)
    lab.run_cli("daemon", "stop")
    [job] = lab.run_json("status", submitted["job"], check=False)
    assert (job["points"][0]["verdict"], job["damaged_files"]) == (verdict, [])
    assert f" {verdict}" in lab.run_cli("results", submitted["job"], check=False).stdout
