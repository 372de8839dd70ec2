"""A disaggregated benchmark on real Slurm, etcd, NATS and Dynamo, as a user runs it."""

import json
import socket
import subprocess
import sys
from pathlib import Path

import httpx
import pytest

from tests.support.jobs import (
    LabJob,
    read_process_env,
    replace_benchmark,
    submit_recipe,
    write_cluster_with_programs,
    write_light_cluster,
    write_recipe,
)
from tests.support.shared import CHECKOUT
from tests.support.wait import wait_until

MANUAL = replace_benchmark({"type": "manual"})
EVERY_KEY = {"key": "AA==", "range_end": "AA=="}
OVER_NATS = {"dynamo": {"request_plane": "nats", "event_plane": "nats"}}


def test_submit_wait_prints_results_and_leaves_nothing(lab):
    printed = lab.run_cli("submit", CHECKOUT / "topologies/lab-disagg.yaml", "--cluster", "lab", "--wait")

    status = LabJob(lab, lab.run_json("status")[0]["job"]).wait_for_end()
    assert status["state"] == "succeeded"
    assert [(point["concurrency"], point["verdict"]) for point in status["points"]] == [
        (1, "valid"),
        (4, "valid"),
        (16, "valid"),
    ]
    assert printed.stdout.count("valid") >= 3
    [attempt] = status["attempts"]
    result = Path(attempt["logs"], "sa-bench_isl_128_osl_32/results_concurrency_16_gpus_16_ctx_8_gen_8.json")
    assert json.loads(result.read_text())["completed"] == 64
    [slurm_job] = [job for job in lab.list_slurm_jobs() if job.id == attempt["slurm_job_id"]]
    assert slurm_job.state == "COMPLETED"


@pytest.mark.parametrize(("fixture", "version"), [("old_dynamo", "1.2.1"), ("other_dynamo", "1.4.2")])
def test_other_dynamo_versions_with_several_workers_on_a_node(lab, tmp_path, request, fixture, version):
    cluster = write_cluster_with_programs(lab, tmp_path, request.getfixturevalue(fixture), dynamo_version=version)
    roles = {"roles": {"prefill": {"workers": 2}, "decode": {"workers": 2}}}
    job = submit_recipe(lab, tmp_path, roles, cluster=cluster)

    status = job.wait_for_end()

    assert status["state"] == "succeeded", status["cause"]
    assert status["points"][0]["verdict"] == "valid"


def test_the_job_has_the_submitters_environment_and_directory(lab, tmp_path):
    lab.run_cli("status", env={"ONLY_THE_DAEMON": "yes"})
    command = replace_benchmark(
        {"type": "custom", "command": 'echo "$PLANTED|${ONLY_THE_DAEMON-unset}|$PWD" > seen.txt'}
    )
    job = submit_recipe(
        lab, tmp_path, command, cluster=write_light_cluster(lab, tmp_path), env={"PLANTED": "a b$c"}, cwd=tmp_path
    )

    assert job.wait_for_end()["state"] == "succeeded"
    assert (tmp_path / "seen.txt").read_text() == f"a b$c|unset|{tmp_path}\n"
    assert (job.directory / "environment.json").stat().st_mode & 0o077 == 0


def get_etcd_access(job):
    env = read_process_env(job.list_pids("decode-0")[0])
    return (env, env["ETCD_ENDPOINTS"], {"name": env["ETCD_AUTH_USERNAME"], "password": env["ETCD_AUTH_PASSWORD"]})


def test_etcd_and_nats_require_credentials_and_a_token_outlasts_any_job(lab, tmp_path):
    job = submit_recipe(lab, tmp_path, MANUAL, OVER_NATS)
    job.wait_for_report(lambda report: report["phase"] == "running")
    env, etcd, user = get_etcd_access(job)

    assert httpx.post(f"{etcd}/v3/kv/range", json=EVERY_KEY, trust_env=False).is_error
    host, port = env["NATS_SERVER"].removeprefix("nats://").split(":")
    with socket.create_connection((host, int(port))) as nats:
        assert b'"auth_required":true' in nats.recv(4096)
    lines = lab.list_job_processes()
    assert not any(user["password"] in line for line in lines.values())
    # Dynamo never logs in again: a frontend whose token expired while the workers loaded exits with 0.
    lifetime_s = lines[job.list_pids("etcd")[0]].split("--auth-token-ttl=")[1].split()[0]
    assert int(lifetime_s) > 30 * 86400

    lab.run_cli("cancel", job.id)
    job.wait_for_end()
    stored = (path.read_bytes() for path in job.directory.rglob("*") if path.is_file())
    assert not any(user["password"].encode() in data for data in stored)


def test_the_watch_on_etcd_outlasts_a_tokens_expiry(lab, tmp_path):
    short_lived = {"services": [{"name": "etcd", "type": "etcd", "args": ["--auth-token-ttl=2"]}]}
    job = submit_recipe(lab, tmp_path, MANUAL, short_lived, cluster=write_light_cluster(lab, tmp_path))
    job.wait_for_report(lambda report: report["phase"] == "running")
    _, etcd, user = get_etcd_access(job)
    http_client = httpx.Client(trust_env=False)

    def log_in():
        return {"Authorization": http_client.post(f"{etcd}/v3/auth/authenticate", json=user).json()["token"]}

    def last_token_has_expired():
        # Using a token renews it, so each attempt leaves a new token unused.
        tokens.append(log_in())
        return http_client.post(f"{etcd}/v3/kv/range", json=EVERY_KEY, headers=tokens[-2]).is_error

    tokens = [log_in()]
    wait_until(last_token_has_expired, interval_s=4)
    http_client.post(f"{etcd}/v3/kv/deleterange", json=EVERY_KEY, headers=log_in()).raise_for_status()

    assert job.wait_for_end()["cause"]["code"] == "worker_left"


def test_a_taken_public_port_is_named_when_a_command_assumes_it(make_lab, tmp_path):
    lab = make_lab(1, rootless=False)
    listen = "import socket; s = socket.create_server(('', 8000)); print(flush=True); input()"
    argv = lab.build_node_command(lab.nodes[0], sys.executable, "-c", listen)
    with subprocess.Popen(argv, stdin=subprocess.PIPE, stdout=subprocess.PIPE) as listener:
        listener.stdout.readline()
        command = replace_benchmark({"type": "custom", "command": "curl localhost:8000/v1/models"})
        job = submit_recipe(lab, tmp_path, {"roles": {"decode": {"nodes": "colocate"}}}, command)
        cause = job.wait_for_end()["cause"]
        listener.stdin.write(b"\n")

    assert (cause["code"], cause["node"]) == ("port_taken", lab.nodes[0])
    assert "8000" in cause["cause"]


def test_two_jobs_at_once_where_nodes_share_their_ports(make_lab, tmp_path):
    lab = make_lab(4, rootless=True)
    first = submit_recipe(lab, tmp_path, MANUAL, cluster=write_light_cluster(lab, tmp_path))
    first.wait_for_report(lambda report: report["phase"] == "running")

    second = submit_recipe(lab, tmp_path, OVER_NATS)

    assert second.wait_for_end()["state"] == "succeeded"
    lab.run_cli("cancel", first.id)
    assert first.wait_for_end()["state"] == "cancelled"


def test_a_bad_recipe_names_its_line_and_holds_no_node(lab, tmp_path):
    recipe = write_recipe(tmp_path, {"benchmark": {"concurrences": [1]}})
    line = next(n for n, text in enumerate(Path(recipe).read_text().splitlines(), 1) if "concurrences" in text)
    before = len(lab.list_slurm_jobs())

    result = lab.run_cli("submit", recipe, "--cluster", "lab", "--wait", check=False)

    assert result.returncode == 1
    assert f"{Path(recipe).name}:{line}" in result.stderr
    assert "concurrencies" in result.stderr
    assert "Traceback" not in result.stderr
    assert len(lab.list_slurm_jobs()) == before


def test_two_jobs_on_one_node_get_their_own_gpus_and_ports(make_lab, tmp_path):
    lab = make_lab(1, rootless=True)
    half = {
        "resources": {"gpus_per_node": 4},
        "roles": {"prefill": {"gpus": 2}, "decode": {"nodes": "colocate", "gpus": 2}},
        "sbatch_directives": {"mem": "1G"},
        "srun_options": {"mem": "1G"},
    }
    jobs = [submit_recipe(lab, tmp_path, MANUAL, half, cluster=write_light_cluster(lab, tmp_path)) for _ in range(2)]
    for job in jobs:
        job.wait_for_report(lambda report: report["phase"] == "running")

    workers = [read_process_env(job.list_pids(step)[0]) for job in jobs for step in ("prefill-0", "decode-0")]

    assert sorted(env["CUDA_VISIBLE_DEVICES"] for env in workers) == ["0,1", "2,3", "4,5", "6,7"]
    assert len({env["DYN_SYSTEM_PORT"] for env in workers}) == 4


def test_teardown_does_not_kill_a_job_with_the_same_id_in_another_lab(make_lab, tmp_path_factory):
    def start_serving_job():
        lab, directory = make_lab(2, rootless=True), tmp_path_factory.mktemp("lab")
        job = submit_recipe(lab, directory, MANUAL, cluster=write_light_cluster(lab, directory))
        return job, job.wait_for_report(lambda report: report["phase"] == "running")["slurm_job_id"]

    (first, first_id), (second, second_id) = start_serving_job(), start_serving_job()
    assert first_id == second_id
    workers = second.list_pids("decode-0")

    first.lab.run_cli("cancel", first.id)
    first.wait_for_end()

    assert second.list_pids("decode-0") == workers != []
