"""`why DIRECTORY` masks the secrets of the job that wrote the logs, from any shell."""

import json

import pytest
from click.testing import CliRunner

from orchestrator.cli.command_group import slurmserve
from orchestrator.host.outputs import claim_output_directory
from orchestrator.model.layout import JobDirectory


@pytest.mark.parametrize("logs_path", ["jobs/abc/attempts/1/logs", "outputs/34/logs"])
def test_the_submitters_secret_is_masked(tmp_path, logs_path):
    job_directory, logs = JobDirectory(tmp_path / "jobs" / "abc"), tmp_path / logs_path
    job_directory.path.mkdir(parents=True)
    job_directory.environment_file.write_text(json.dumps({"variables": {"GROQ_KEY": "planted-0123"}}))
    claim_output_directory(tmp_path / "outputs" / "34", "abc")
    logs.mkdir(parents=True)
    (logs / "benchmark.out").write_text("RuntimeError: rejected planted-0123\n")
    cluster_file = tmp_path / "cluster.yaml"
    cluster_file.write_text(f"jobs_dir: {tmp_path}/jobs")

    result = CliRunner().invoke(slurmserve, ["why", str(logs), "--cluster", str(cluster_file), "--json"])

    assert json.loads(result.stdout)["text"] == "RuntimeError: rejected <redacted>"
    assert "planted" not in result.stdout
