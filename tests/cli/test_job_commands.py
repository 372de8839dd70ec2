"""Commands that submit, follow and manage jobs, on a lab."""

import contextlib
import json
import os
import pty
import signal
import subprocess
import sys
import threading
import urllib.request
from http.server import BaseHTTPRequestHandler, HTTPServer
from pathlib import Path

import pytest

from tests.support.service import HTML_INJECTION
from tests.support.wait import wait_until

pytestmark = pytest.mark.lab


def read_until(stream, text):
    received = ""
    while text not in received:
        line = stream.readline()
        assert line, f"no {text!r} in: {received}"
        received += line
    return received


def run_on_terminal(lab_daemon, *arguments, stop_at=None, env=None):
    """Return the command's output on a pseudo-terminal. Send SIGINT once it has printed `stop_at`."""
    primary_fd, secondary_fd = pty.openpty()
    env = {"TERM": "xterm", "NO_COLOR": "", "COLUMNS": "160", "LINES": "100", **(env or {})}
    process = lab_daemon.start(*arguments, stdout=secondary_fd, stderr=secondary_fd, env=env)
    os.close(secondary_fd)
    output = b""
    with contextlib.suppress(OSError), open(primary_fd, "rb", buffering=0) as terminal:
        while data := terminal.read(65536):
            output += data
            if stop_at and stop_at.encode() in output:
                process.send_signal(signal.SIGINT)
                stop_at = None
    assert process.wait() == 0, output
    return output.decode()


def test_wait_ends_with_the_results_or_the_root_cause(lab_daemon):
    header, *rows = lab_daemon.succeeded_stdout.splitlines()[:3]
    assert header.split()[:3] == ["ISL", "OSL", "CONC"]
    assert [(row.split()[2], " ".join(row.split()[-2:])) for row in rows] == [
        ("1", "valid (mocker)"),
        ("2", "valid (mocker)"),
    ]
    assert "decode-0 is registered" in lab_daemon.succeeded_stderr

    cause = lab_daemon.failed_job.cause
    assert f"{cause.file}:{cause.line}" in lab_daemon.failed_submission.stdout
    assert f"RuntimeError: {HTML_INJECTION}" in lab_daemon.failed_submission.stdout
    assert lab_daemon.failed_submission.stderr.count("exited with status 3") == 1
    assert (
        lab_daemon.json("wait", lab_daemon.succeeded_job.job, lab_daemon.failed_job.job, status=1)[1]["state"]
        == "failed"
    )


def test_a_job_is_found_by_a_prefix_or_its_slurm_id(lab_daemon):
    job = lab_daemon.succeeded_job

    by_prefix, by_slurm = lab_daemon.json("status", job.job[:5], job.slurm_job_id)

    assert by_prefix == by_slurm
    assert (by_prefix["job"], by_prefix["state"], by_prefix["cause"]) == (job.job, "succeeded", None)
    assert len(by_prefix["attempts"][0]["nodes"]) == 2
    assert [(point["concurrency"], point["verdict"]) for point in by_prefix["points"]] == [(1, "valid"), (2, "valid")]
    assert [line["job"] for line in lab_daemon.json("status", "--tag", "first")] == [job.job]
    assert "of it measuring" in lab_daemon.run("status", job.job).stdout
    assert lab_daemon.json("results", job.job)[1]["metrics"]["output_throughput"] > 0
    assert "zzzz" in lab_daemon.run("status", "zzzz", status=1).stderr


def test_logs_of_one_step_or_of_all(lab_daemon):
    job, name = lab_daemon.failed_job.job, Path(lab_daemon.failed_job.cause.file).name

    assert lab_daemon.run("logs", job, name, "-n", "3").stdout.splitlines()[0] == "30000"
    assert len(lab_daemon.run("logs", job, name, "-n", "25000").stdout.splitlines()) == 25000
    labels = {
        line.partition(" | ")[0] for line in lab_daemon.run("logs", lab_daemon.succeeded_job.job).stdout.splitlines()
    }
    assert labels >= {"etcd", "prefill-0", "decode-0"}
    assert lab_daemon.run("logs", lab_daemon.succeeded_job.job, "decode", "-n", "1").stdout.startswith("decode-0 | ")
    assert "Available logs: " in lab_daemon.run("logs", job, "nothing", status=1).stderr


def test_followers_outlive_the_daemon_and_ctrl_c_only_detaches(lab_daemon):
    recipe, gate = lab_daemon.write_gated_recipe()
    [job] = lab_daemon.submit_jobs(recipe)
    logs = lab_daemon.start("logs", job, "-f")
    waiting, interrupted = lab_daemon.start("wait", job, "--json"), lab_daemon.start("wait", job)
    read_until(logs.stdout, "before")

    read_until(interrupted.stderr, "running")
    interrupted.send_signal(signal.SIGINT)
    assert f"slurmserve cancel {job}" in interrupted.stderr.read()
    assert interrupted.wait() == 130
    assert "registered: prefill-0, decode-0" in run_on_terminal(lab_daemon, "status", "--watch", stop_at="LEFT")
    lab_daemon.run("daemon", "restart")
    os.kill(lab_daemon.client.info().pid, signal.SIGKILL)
    gate.touch()

    out, progress = waiting.communicate()
    assert (waiting.returncode, json.loads(out)["state"]) == (0, "succeeded")
    assert progress.count("The deployment is ready") == 1
    remaining_output = logs.stdout.read()
    assert "| after" in remaining_output and "| before" not in remaining_output
    assert logs.wait() == 0


def test_a_job_runs_with_its_own_submitters_environment(lab_daemon, tmp_path):
    lab_daemon.run("daemon", "stop")
    # In the foreground, the daemon has the whole environment of its parent process.
    daemon = lab_daemon.start("daemon", "run", env={"FIRST": "1"}, stdout=None, stderr=None)
    wait_until(lab_daemon.home.socket.exists)
    recipe = lab_daemon.write_command_recipe("echo first=$FIRST second=$SECOND umask=$(umask)")
    arguments = ("submit", os.path.relpath(recipe, tmp_path), "--cluster", lab_daemon.light_cluster, "--wait")

    [job] = lab_daemon.json(*arguments, env={"SECOND": "a b", "NOT_UTF8": "\udcff"}, cwd=tmp_path, umask=0o027)

    assert "first= second=a b umask=0027" in lab_daemon.run("logs", job["job"]).stdout
    assert lab_daemon.client.info().pid == daemon.pid
    daemon.terminate()
    daemon.wait()


def test_serve_only_prints_an_endpoint_that_answers(lab_daemon):
    served = lab_daemon.run(
        "submit", lab_daemon.write_recipe(), "--cluster", lab_daemon.light_cluster, "--serve-only", "--rehearse"
    ).stdout
    job = served.split()[0]
    endpoint = lab_daemon.client.job(job).endpoint

    assert f"curl {endpoint}/v1/models" in served and "ssh -N -L" in served and "(rehearsal)" in served
    with urllib.request.build_opener(urllib.request.ProxyHandler({})).open(f"{endpoint}/v1/models") as reply:
        assert reply.status == 200
    lab_daemon.run("cancel", job)
    assert lab_daemon.json("wait", job, status=1)[0]["state"] == "cancelled"


def test_sweep_commands_cover_all_jobs_and_a_refused_variant_stops_no_other(lab_daemon):
    delayed_start = {"sbatch_directives": {"begin": "now+1day"}}
    recipes = [
        lab_daemon.write_recipe(delayed_start),
        lab_daemon.write_recipe(delayed_start, {"name": "b"}),
        lab_daemon.write_recipe({"modle": 1}),
    ]

    process = lab_daemon.run("submit", *recipes, "--cluster", "lab", "--priority", "3", "--json", status=1)

    first, second, refused = map(json.loads, process.stdout.splitlines())
    assert "modle" in refused["error"] and "modle" in process.stderr and first["priority"] == 3
    sweep = first["sweep"]
    waiting = lab_daemon.start("wait", sweep)
    assert sweep in lab_daemon.run("sweeps").stdout
    assert second["job"] in lab_daemon.run("status", sweep).stdout
    lab_daemon.run("cancel", sweep)
    assert waiting.communicate()[0].endswith("2 cancelled\n") and waiting.returncode == 1
    assert len(lab_daemon.json("retry", sweep)) == 2
    lab_daemon.run("cancel", sweep)


@pytest.fixture
def webhook():
    """Yield a webhook URL and the list of texts posted to it."""
    posted_texts = []

    class WebhookHandler(BaseHTTPRequestHandler):
        def do_POST(self):
            posted_texts.append(json.loads(self.rfile.read(int(self.headers["content-length"])))["text"])
            self.send_response(204)
            self.end_headers()

    with HTTPServer(("127.0.0.1", 0), WebhookHandler) as server:
        threading.Thread(target=server.serve_forever, args=[0.05]).start()
        yield f"http://127.0.0.1:{server.server_port}/hook", posted_texts
        server.shutdown()


def test_submit_without_reuse_with_a_webhook_and_again_with_resume(lab_daemon, webhook):
    url, posted_texts = webhook
    delayed_start = {"sbatch_directives": {"begin": "now+2day"}}
    recipes = [lab_daemon.write_recipe(delayed_start, {"benchmark": {"osl": osl}}) for osl in (17, 18)]

    jobs = lab_daemon.submit_jobs(*recipes, "--no-reuse", "--webhook", url)

    sweep = lab_daemon.client.job(jobs[0]).sweep
    wait_until(lambda: len({job.slurm_job_id for job in lab_daemon.client.select(jobs)} - {None}) == 2)
    resumed_output = lab_daemon.run("submit", *recipes, "--resume", "--cluster", lab_daemon.light_cluster).stdout
    assert [line.split()[:2] for line in resumed_output.splitlines()[:2]] == [["Kept", job] for job in jobs]
    lab_daemon.client.cancel(jobs)
    wait_until(lambda: f"Sweep {sweep} has ended: 2 cancelled" in posted_texts)
    wait_until(lambda: {f"Job {job} has ended: cancelled" for job in jobs} <= set(posted_texts))


def test_nodes_are_quarantined_and_cleared(lab_daemon):
    lab_daemon.run("nodes", "add", "n[05-06]", "--reason", "fan\x1b[2J", "--for", "2h", "--cluster", "lab")

    assert "fan\ufffd[2J" in lab_daemon.run("nodes").stdout
    lab_daemon.run("nodes", "clear", status=2)
    assert [node["node"] for node in lab_daemon.json("nodes", "clear", "--all")] == ["n05", "n06"]


def test_gc_dry_run_lists_jobs_and_removes_nothing(lab_daemon):
    assert lab_daemon.run("gc").stdout.startswith("Removed 0 files")
    assert lab_daemon.failed_job.job in lab_daemon.json("gc", "--older-than", "0s", "--dry-run")[0]["jobs"]
    assert Path(lab_daemon.failed_job.cause.file).exists()


def test_colour_requires_a_terminal_without_no_color(lab_daemon):
    assert "\x1b[32msucceeded" in run_on_terminal(lab_daemon, "status", lab_daemon.succeeded_job.job)
    assert "\x1b" not in run_on_terminal(
        lab_daemon, "status", lab_daemon.succeeded_job.job, "--watch", env={"NO_COLOR": "1"}
    )
    assert "\x1b" not in lab_daemon.succeeded_stdout + lab_daemon.succeeded_stderr


def test_bash_completes_job_ids(lab_daemon):
    script = f"""
        eval "$(slurmserve completion bash)"
        COMP_WORDS=(slurmserve cancel {lab_daemon.succeeded_job.job[:5]}) COMP_CWORD=2
        _slurmserve_completion slurmserve && echo "${{COMPREPLY[@]}}"
    """
    assert lab_daemon.lab.run_command("bash", "-c", script).stdout.strip() == lab_daemon.succeeded_job.job


def test_status_imports_nothing_heavy(lab_daemon):
    argv = [sys.executable, "-X", "importtime", "-m", "orchestrator", "status"]
    lines = subprocess.run(argv, env=lab_daemon.env, capture_output=True, text=True, check=True).stderr.splitlines()

    imported = {line.rpartition("|")[2].strip() for line in lines}
    assert "httpcore" in imported
    assert not imported & {"rich", "pygments", "pydantic", "fastapi", "structlog", "yaml"}
