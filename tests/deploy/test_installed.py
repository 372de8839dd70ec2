"""Installed outside the checkout, the package has all that the lab and its job need."""

import json
import os
import subprocess
import sys
import sysconfig
import tempfile
from pathlib import Path

import pytest

from tests.support.shared import CHECKOUT


def run_program(*argv, **options):
    result = subprocess.run(list(map(str, argv)), capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.fixture
def wheel(tmp_path):
    run_program(sys.executable, "-m", "uv", "build", "--wheel", "--python", sys.executable, "-o", tmp_path, CHECKOUT)
    return next(tmp_path.glob("*.whl"))


def assert_it_runs_the_job(environment):
    with tempfile.TemporaryDirectory() as home:
        env = {name: value for name, value in os.environ.items() if name not in ("PYTHONPATH", "SLURM_CONF")}
        env |= {"SLURMSERVE_HOME": home, "PATH": "/usr/bin:/bin"}

        def run_slurmserve(*arguments):
            return run_program(environment / "bin/slurmserve", *arguments, env=env, cwd=home)

        (recipe,) = environment.glob("lib/*/site-packages/orchestrator/shipped/topologies/lab-disagg.yaml")
        try:
            run_slurmserve("lab", "up", "--nodes", "2")
            job = json.loads(run_slurmserve("submit", recipe, "--cluster", "lab", "--json"))["job"]
            run_slurmserve("wait", job)
            view = json.loads(run_slurmserve("status", job, "--json"))
            order = json.loads(Path(view["attempts"][0]["directory"], "order.json").read_text())
            listed = [json.loads(line) for line in run_slurmserve("cluster", "list", "--json").splitlines()]
        finally:
            run_slurmserve("lab", "down")
    assert [point["verdict"] for point in view["points"]] == ["valid"] * 3
    assert Path(order["site"]["python"]).is_relative_to(environment)
    assert {path.stem for path in CHECKOUT.glob("clusters/*.yaml")} <= {row["cluster"] for row in listed}


def test_the_wheel_on_this_environments_libraries(wheel, tmp_path):
    environment = tmp_path / "venv"
    run_program(sys.executable, "-m", "venv", "--without-pip", environment)
    run_program(sys.executable, "-m", "uv", "pip", "install", "--python", environment, "--no-deps", wheel)
    # The .pth files in a directory that a .pth file adds are ignored, so the checkout is not importable.
    (next(environment.glob("lib/*/site-packages")) / "libraries.pth").write_text(sysconfig.get_path("purelib"))

    assert_it_runs_the_job(environment)


@pytest.mark.opt_in
@pytest.mark.timeout(1800)
@pytest.mark.skipif(not os.environ.get("SLURMSERVE_TEST_INSTALL"), reason="set SLURMSERVE_TEST_INSTALL=1")
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_plain_pip(wheel, tmp_path, source):
    environment = tmp_path / "venv"
    run_program(sys.executable, "-m", "venv", environment)
    requirement = {"wheel": wheel, "git": f"slurmserve @ git+file://localhost{CHECKOUT}"}[source]
    run_program(environment / "bin/pip", "install", requirement, cwd=tmp_path)

    assert_it_runs_the_job(environment)
