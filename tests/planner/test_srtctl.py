"""Launcher scripts that were written for srt-slurm work with a link named `srtctl`."""

import json
import re
import sys
from pathlib import Path

import pytest
import yaml

from tests.support import light_dynamo
from tests.support.jobs import RECIPE, merge_layers, replace_benchmark
from tests.support.wait import wait_until

SCHEMA_1 = {
    "base": {
        "name": "family",
        "model": RECIPE["model"],
        "resources": {
            "gpu_type": "fake",
            "gpus_per_node": 8,
            "prefill_nodes": 1,
            "prefill_workers": 1,
            "decode_nodes": 1,
        },
        "backend": {"type": "mocker"},
        "dynamo": {"install": False},
        "frontend": {"enable_multiple_frontends": False},
        "benchmark": {"type": "sa-bench", "isl": 64, "osl": 8, "concurrencies": "2x4", "num_prompts_mult": 2},
    },
    "override_wide": {"resources": {"decode_workers": 2}},
}

SHELL_LAUNCHER = r"""
set -euo pipefail
printed=$(srtctl apply -f recipe.yaml:override_wide --tags a,b --no-preflight --setup-script mark.sh 2>&1)
id=$(grep -oP '✅ Job \K[0-9]+' <<< "$printed")
test "$(grep -cP 'Job [0-9]+' <<< "$printed")" = 1
test -f "outputs/$id/logs/sweep_$id.log"
test "$(squeue -h -t all -j "$id" -o %j)" = "$RUNNER_NAME"
while [ -n "$(squeue -h -j "$id")" ]; do sleep 0.1; done
tar czf logs.tar.gz -C "outputs/$id" logs
echo "$id"
"""


@pytest.fixture
def run_in_checkout(lab, tmp_path):
    """Create a launcher's working directory, and return a function that runs a command in it."""
    for name in ("bin", "configs"):
        (tmp_path / name).mkdir()
    (tmp_path / "bin/srtctl").symlink_to(Path(sys.executable).with_name("slurmserve"))
    site = yaml.safe_load(lab.cluster_file.read_text())
    site["path"] = [str(light_dynamo.install(tmp_path / "light")), *site["path"]]
    site.pop("configs_dir", None)
    (tmp_path / "srtslurm.yaml").write_text(yaml.safe_dump(site))

    def run(*argv, recipe, env=None, **options):
        (tmp_path / "recipe.yaml").write_text(yaml.safe_dump(recipe))
        variables = {"PATH": f"{tmp_path}/bin:{lab.env['PATH']}", "RUNNER_NAME": "runner-7", "LC_ALL": "C.UTF-8"}
        return lab.run_command(*argv, cwd=tmp_path, env=variables | {"SLURMSERVE_CLUSTER": ""} | (env or {}), **options)

    return run


def read_records(process):
    return [json.loads(line) for line in process.stdout.splitlines()]


def wait_for_slurm_state(lab, job_id):
    wait_until(lambda: not lab.run_command("squeue", "-h", "-j", job_id).stdout)
    return re.search(
        r"JobState=(\S+).* ExitCode=(\S+)", lab.run_command("scontrol", "-o", "show", "job", job_id).stdout
    ).groups()


def test_a_shell_launcher_finds_its_id_log_and_results(lab, tmp_path, run_in_checkout):
    (tmp_path / "configs/mark.sh").write_text("echo the setup script ran\n")

    job_id = run_in_checkout("bash", "-c", SHELL_LAUNCHER, recipe=SCHEMA_1).stdout.strip()

    assert wait_for_slurm_state(lab, job_id) == ("COMPLETED", "0:0")
    directory = tmp_path / "outputs" / job_id
    assert {path.name for path in directory.iterdir()} == {
        ".slurmserve-job",
        "config.yaml",
        "config_wide.yaml",
        "sbatch_script.sh",
        "recipe.lock.yaml",
        f"{job_id}.json",
        "logs",
    }
    metadata = json.loads((directory / f"{job_id}.json").read_text())
    assert (metadata["tags"], metadata["resources"]["decode_workers"]) == (["a", "b"], 2)
    results = sorted(directory.glob("logs/*isl*osl*/results_concurrency_*.json"))
    assert [path.name for path in results] == [f"results_concurrency_{c}_gpus_16_ctx_8_gen_8.json" for c in (2, 4)]
    result = json.loads(results[0].read_text())
    assert result.keys() >= {
        "model_id",
        "total_token_throughput",
        "benchmark_start_time_unix",
        "benchmark_end_time_unix",
    }
    assert all(isinstance(value, int | float) for key, value in result.items() if key.endswith("ms"))
    assert all(value > 0 for key, value in result.items() if "tpot" in key)
    rollup = json.loads((directory / "logs/benchmark-rollup.json").read_text())
    assert [run["concurrency"] for run in rollup["runs"]] == [2, 4]
    assert rollup["runs"][0]["throughput_toks"] == result["output_throughput"]
    assert "succeeded" in (directory / f"logs/sweep_{job_id}.log").read_text()
    assert (directory / "logs/infra.out").read_text()
    assert "the setup script ran" in next(directory.glob("logs/*_decode_w1.out")).read_text()
    [replanned] = lab.run_json("plan", directory / "recipe.lock.yaml", "--cluster", "lab")
    assert (replanned["name"], len(replanned["workers"])) == ("family_wide", 3)


@pytest.mark.parametrize(("status", "state"), [(0, "COMPLETED"), (7, "FAILED")])
def test_a_json_launcher_gets_two_records_and_slurms_verdict(lab, tmp_path, run_in_checkout, status, state):
    command = f'echo "levels $CONC_LIST at $SRT_FRONTEND_HOST:$SRT_FRONTEND_PORT for $WHO"; exit {status}'
    recipe = merge_layers(
        RECIPE, replace_benchmark({"type": "custom", "command": command}), {"policy": {"max_attempts": 3}}
    )
    edits = ("benchmark.stream_output=true", "srun_options.container-workdir=/infmax-workspace", "benchmark.env.WHO=us")
    arguments = ["--json", "--yes", "--file", "absent.yaml", "-f", "recipe.yaml", "--output", "elsewhere"]
    before = len(lab.list_slurm_jobs())

    process = run_in_checkout(
        "srtctl", "apply", *arguments, *(f"--set={edit}" for edit in edits), recipe=recipe, env={"CONC_LIST": "1 2"}
    )

    accepted, reply = read_records(process)
    job_id = reply["slurm_job_id"]
    assert accepted["status"] == "accepted"
    assert accepted.items() - {("status", "accepted")} <= {(k, v) for k, v in reply.items() if not isinstance(v, list)}
    assert (reply["schema_version"], reply["submission_index"], reply["recipe_path"]) == (1, 1, "recipe.yaml")
    assert (reply["status"], reply["job_name"], reply["tags"]) == ("submitted", "runner-7", None)
    assert reply["output_dir"] == str(tmp_path / "elsewhere" / job_id)
    assert reply["applied_overrides"] == list(edits)
    final_state = wait_for_slurm_state(lab, job_id)
    assert (final_state[0], final_state[1] == "0:0") == (state, status == 0)
    assert re.search(
        r"levels 1 2 at [\d.]+:\d+ for us", Path(reply["output_dir"], f"logs/sweep_{job_id}.log").read_text()
    )
    lab.run_cli("wait", reply["job"], check=False)
    assert len(lab.list_slurm_jobs()) == before + 1


def test_a_launcher_cancels_by_name(lab, run_in_checkout):
    reply, _ = read_records(
        run_in_checkout("srtctl", "apply", "--json", "--serve-only", "-f", "recipe.yaml", recipe=RECIPE)
    )

    lab.run_command("scancel", "--name=runner-7")

    assert wait_for_slurm_state(lab, reply["slurm_job_id"])[0] == "CANCELLED"
    lab.run_cli("wait", reply["job"], check=False)
    assert lab.run_json("status", reply["job"], check=False)[0]["state"] == "cancelled"


@pytest.mark.parametrize(
    ("change", "arguments", "code", "exit_status", "cause"),
    [
        ({"roles": {"decode": {"wokrers": 2}}}, [], "recipe_invalid", 1, "wokrers"),
        ({"schema": 3}, [], "recipe_schema_unsupported", 1, "schema"),
        ({"policy": {"required_env": ["ABSENT"]}}, [], "preflight_failed", 1, "ABSENT"),
        ({"slurm": {"partition": "absent"}}, [], "sbatch_rejected", 1, "partition"),
        ({"sbatch_directives": {"no-such-option": "1"}}, [], "sbatch_rejected", 1, "no-such-option"),
        ({}, ["--cluster", "absent.yaml"], "setup_incomplete", 1, "absent.yaml"),
        ({}, ["--set", "name"], "invocation_invalid", 2, "KEY=VALUE"),
        ({}, ["-f", "absent.yaml"], "invocation_invalid", 2, "absent.yaml"),
        ({}, ["-f", "recipe.yaml:override_absent"], "invocation_invalid", 2, "override_absent"),
    ],
)
def test_a_rejection_is_one_error_record(lab, tmp_path, run_in_checkout, change, arguments, code, exit_status, cause):
    before = len(lab.list_slurm_jobs())
    apply = ("srtctl", "apply", "--json", "--failures-file", "new/failures.jsonl", "-f", "recipe.yaml")

    process = run_in_checkout(*apply, *arguments, recipe=merge_layers(RECIPE, change), check=False)

    [record] = read_records(process)
    assert (process.returncode, record["status"], record["code"]) == (exit_status, "error", code)
    assert cause in record["error"]
    assert json.loads((tmp_path / "new/failures.jsonl").read_text()) == record
    assert len(lab.list_slurm_jobs()) == before


def test_a_failure_beside_an_accepted_job_exits_with_3(lab, run_in_checkout):
    family = {"base": RECIPE, "override_bad": {"name": []}, "override_good": {"name": "good"}}

    process = run_in_checkout("srtctl", "apply", "--json", "-f", "recipe.yaml", recipe=family, check=False)

    records = read_records(process)
    lab.run_cli("cancel", records[0]["job"])
    assert process.returncode == 3
    assert [(record["status"], record["submission_index"]) for record in records] == [
        ("accepted", 2),
        ("submitted", 2),
        ("error", 1),
    ]


def test_dry_run_shows_the_job_and_submits_nothing(lab, tmp_path, run_in_checkout):
    before = len(lab.list_slurm_jobs())

    process = run_in_checkout("srtctl", "dry-run", "-f", "recipe.yaml", recipe=SCHEMA_1).stdout

    assert "#SBATCH --job-name=runner-7\n#SBATCH --nodes=2" in process
    assert "decode-1:" in process
    assert len(lab.list_slurm_jobs()) == before
    assert not (tmp_path / "outputs").exists()


def test_a_secret_from_the_command_line_is_in_no_file_that_others_can_read(lab, tmp_path, run_in_checkout):
    secret = "correct-horse-battery"
    apply = ("srtctl", "apply", "-f", "recipe.yaml:override_wide", "--set", f"environment.HF_TOKEN={secret}")

    job_id = re.search(r"Job (\d+)", run_in_checkout(*apply, recipe=SCHEMA_1).stdout)[1]

    assert wait_for_slurm_state(lab, job_id) == ("COMPLETED", "0:0")
    files = [path for path in (tmp_path / "outputs" / job_id).rglob("*") if path.is_file()]
    file_modes = {path.name: path.stat().st_mode & 0o077 for path in files if secret.encode() in path.read_bytes()}
    assert file_modes == {"recipe.lock.yaml": 0, "config_wide.yaml": 0}


def test_step_output_is_private_under_any_umask_and_the_launcher_can_use_it(lab, tmp_path, run_in_checkout):
    recipe = merge_layers(
        RECIPE, replace_benchmark({"type": "custom", "command": "echo $HF_TOKEN", "stream_output": True})
    )
    recipe["environment"] = {"WANDB_KEY": "planted-in-the-recipe"}
    apply = ("sh", "-c", "umask 000; srtctl apply --json -f recipe.yaml")

    _, reply = read_records(run_in_checkout(*apply, recipe=recipe, env={"HF_TOKEN": "planted-token"}))

    assert wait_for_slurm_state(lab, reply["slurm_job_id"]) == ("COMPLETED", "0:0")
    output_directory = Path(reply["output_dir"])
    logs = output_directory / "logs"
    assert "planted-token" in (logs / "benchmark.out").read_text()
    private_paths = (logs, logs / f"sweep_{reply['slurm_job_id']}.log", output_directory / "config.yaml")
    assert [path.stat().st_mode & 0o777 for path in private_paths] == [0o700, 0o600, 0o600]
    run_in_checkout("rm", "-r", "outputs/" + reply["slurm_job_id"], recipe=recipe)
