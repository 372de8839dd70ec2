"""Runs a release on a lab, and archives its state and replies.

`generate.sh` starts it in the release's Python, so it imports that checkout's modules and test helpers.
"""

import json
import os
import subprocess
import sys
import tarfile
from pathlib import Path

import yaml
from tests.support.desk import script_recipe, serving_recipe

from orchestrator import __version__
from tests.support.images import layer
from tests.support.registry import Registry
from tests.support.timed_server import serving
from tests.support.wait import until

SITE = Path("/srv/site")
HOME = SITE / "home"
CENTURY = "5200w"
EXCLUDED = ("home/lab", "home/service/daemon.", "home/service/crash.log", "cache")
replies = {}


def run_cli(*arguments, check=True):
    command = [sys.executable, "-m", "orchestrator", *map(str, arguments)]
    result = subprocess.run(command, capture_output=True, text=True)
    assert not (check and result.returncode), f"{arguments}\n{result.stdout}{result.stderr}"
    return result.stdout


def run_json(*arguments, check=True):
    return [json.loads(line) for line in run_cli(*arguments, "--json", check=check).splitlines()]


def record_reply(*arguments, check=True):
    print(*arguments, flush=True)
    reply = replies[" ".join(map(str, arguments))] = run_json(*arguments, check=check)
    return reply


def write_yaml(name, document):
    (SITE / name).write_text(yaml.safe_dump(document, sort_keys=False))
    return name


def write_cluster(name, **keys):
    profile = yaml.safe_load((HOME / "lab/cluster.yaml").read_text())
    directories = {f"{kind}_dir": str(SITE / kind) for kind in ("jobs", "images", "cache")}
    return write_yaml(f"{name}.yaml", profile | directories | {"cluster": name} | keys)


def read_report(job):
    path = Path(job["directory"], "attempts/1/report.json")
    return json.loads(path.read_text()) if path.exists() else {"points": [], "outcome": None, "phase": None}


def build_recipe(name, **benchmark):
    return serving_recipe("/srv/model", **benchmark) | {"name": name}


def run_jobs(cluster):
    """Returns the job ids by scenario."""
    options = ("--cluster", cluster)
    sweep = {"base": build_recipe("sweep", concurrencies=[1, 2])}
    sweep |= {"override_short": {"benchmark": {"isl": 16}}, "override_long": {"benchmark": {"isl": 48}}}
    write_yaml("sweep.yaml", sweep)
    record_reply("plan", "sweep.yaml", *options)
    record_reply("check", "sweep.yaml", *options)
    host, guest = sorted(
        record_reply("submit", "sweep.yaml", *options, "--tag", "nightly", "--wait"),
        key=lambda job: job["attempts"][0]["reused"],
    )

    script = "echo loading; echo 'ValueError: the planted failure'; exit 3"
    write_yaml("failed.yaml", script_recipe(script, name="failed"))
    [failed] = record_reply("submit", "failed.yaml", *options)
    record_reply("wait", failed["job"], check=False)
    record_reply("retry", failed["job"])
    run_cli("wait", failed["job"], check=False)

    slow = build_recipe("resumable", concurrencies=[1, 2], osl=200)
    slow["engine"]["speedup_ratio"] = 1
    [cancelled] = run_json("submit", write_yaml("resumable.yaml", slow), *options)
    until(lambda: read_report(cancelled)["points"], timeout_s=300)
    record_reply("cancel", cancelled["job"])
    run_cli("wait", cancelled["job"], check=False)
    [resumed] = run_json("submit", "resumable.yaml", *options, "--resume", "--wait")
    assert [point["attempt"] for point in resumed["points"]] == [0, 1]

    script = 'cd "$SLURMSERVE_LOGS"; echo score 0.5 | tee results.log results.out'
    custom = build_recipe("custom") | {"benchmark": {"type": "custom", "command": script}}
    [custom] = run_json("submit", write_yaml("custom.yaml", custom), *options, "--wait")

    write_yaml("applied.yaml", build_recipe("applied"))
    [reply] = record_reply("apply", "-f", "applied.yaml", "-o", SITE / "outputs", *options)
    [applied] = run_json("wait", reply["slurm_job_id"])

    jobs = {"succeeded": host, "guest": guest, "failed": failed, "cancelled": cancelled}
    jobs |= {"resumed": resumed, "custom": custom, "applied": applied}
    return {scenario: job["job"] for scenario, job in jobs.items()}


def import_image():
    Path("/srv/registry").mkdir()
    registry = Registry(Path("/srv/registry"))
    try:
        registry.push("test/tiny:1", [layer({"bin/sh": "#!/bin/false\n", "etc/os-release": "ID=test\n"})])
        cluster = write_cluster("containers", runtime="apptainer", import_on="login")
        record_reply("images", "import", f"{registry.address}/test/tiny:1", "--cluster", cluster)
        record_reply("images", "list", "--cluster", cluster)
        record_reply("images", "verify", "--cluster", cluster)
        record_reply("images", "prune", "--dry-run", "--cluster", cluster)
    finally:
        registry.close()


def record_bench():
    shape = ("--isl", "32", "--osl", "8", "--concurrency", "2", "--output", "bench-results")
    with serving() as server:
        replies["bench"] = run_json("bench", server.url, "--model", "m", "--tokenizer", "/srv/model", *shape)


def record_queries(jobs):
    for job in jobs.values():
        for command in ("status", "results", "why", "logs"):
            record_reply(command, job, check=False)
        record_reply("logs", job, "--list")
    [sweep] = record_reply("sweeps")
    record_reply("status", sweep["sweep"])
    record_reply("status", "--all")
    record_reply("report", sweep["sweep"])
    record_reply("compare", jobs["cancelled"], jobs["resumed"], check=False)
    record_reply("nodes")
    record_reply("token", "list")
    record_reply("gc", "--older-than", "1s", "--dry-run")
    record_reply("daemon", "status")
    record_reply("lab", "status")


def run_unfinished_jobs():
    """In a home of its own: one job ends after the daemon has stopped, and another stays queued."""
    cluster = write_cluster("limited", jobs_dir=str(SITE / "unfinished-jobs"), limits={"max_jobs": 1})
    os.environ["SLURMSERVE_HOME"] = str(SITE / "unfinished-home")
    running = write_yaml("running.yaml", build_recipe("running", concurrencies=[1, 2]))
    [running] = run_json("submit", running, "--cluster", cluster)
    until(lambda: read_report(running)["phase"], timeout_s=300)
    queued = write_yaml("queued.yaml", script_recipe("echo it ran", name="queued"))
    [queued] = run_json("submit", queued, "--cluster", cluster)
    run_cli("daemon", "stop")
    assert not read_report(running)["outcome"]
    until(lambda: read_report(running)["outcome"], timeout_s=300)
    os.environ["SLURMSERVE_HOME"] = str(HOME)
    return {"running": running["job"], "queued": queued["job"]}


def write_archive(checkout, path):
    def select_member(member):
        if member.name.startswith(EXCLUDED) or "service/daemon." in member.name:
            return None
        if member.isfile():
            data = (SITE / member.name).read_bytes()
            assert checkout.encode() not in data, f"{member.name} has the checkout's path"
        return member

    with tarfile.open(path, "w:xz") as archive:
        for entry in sorted(SITE.iterdir()):
            archive.add(entry, entry.name, filter=select_member)


def main(checkout, output_directory):
    run_cli("lab", "up", "--nodes", "2", "--rootless")
    try:
        import_image()
        record_bench()
        cluster = write_cluster("site")
        jobs = run_jobs(cluster)
        unfinished_jobs = run_unfinished_jobs()
        record_reply("nodes", "add", "n02", "--reason", "Xid 79", "--for", CENTURY, "--cluster", cluster)
        tokens = {
            "read": record_reply("token", "create", "grafana")[0]["token"],
            "full": record_reply("token", "create", "ci", "--full", "--expires", CENTURY)[0]["token"],
        }
        record_queries(jobs)
        command = ["curl", "-sf", "--unix-socket", HOME / "service/daemon.sock", "http://localhost/openapi.json"]
        manifest = {"jobs": jobs, "unfinished_jobs": unfinished_jobs, "tokens": tokens, "replies": replies}
        manifest["openapi"] = json.loads(subprocess.check_output(command))
        (SITE / "manifest.json").write_text(json.dumps(manifest))
    finally:
        run_cli("lab", "down")
    write_archive(checkout, Path(output_directory, f"{__version__}.tar.xz"))


if __name__ == "__main__":
    main(*sys.argv[1:])
