"""`cluster init`, and how `cluster setup` edits a profile."""

import os
import platform

import pytest
import yaml

from orchestrator.config.cluster_loader import load_cluster
from orchestrator.site import profiles

PARTITIONS = """
NodeName=c1 NodeAddr=127.0.0.1 Port=1 CPUs=4
PartitionName=cpu Nodes=c1 Default=YES
PartitionName=gpu Nodes=n01 MaxTime=90
"""


def test_init_reads_the_site_and_saves_a_profile_that_loads(lab, tmp_path):
    (created,) = lab.run_json("cluster", "init", "here", "--root", "shared", "--account", "team", cwd=tmp_path)

    cluster = load_cluster("here", cwd=tmp_path, env=os.environ)
    assert (cluster.default_partition, cluster.default_account, cluster.gpus_per_node) == ("lab", "team", 8)
    assert (cluster.architecture, cluster.jobs_dir) == (platform.machine(), f"{tmp_path}/shared/jobs")
    assert cluster.env == {"SLURM_CONF": lab.variables["SLURM_CONF"]} and not cluster.warnings
    assert cluster.use_segment_sbatch_directive == (created["slurm"] >= "24.05")
    assert "exists already" in lab.run_cli("cluster", "init", "here", check=False).stderr
    lab.run_cli("cluster", "init", "here", "--force")
    assert {"here", "lab"} <= {row["cluster"] for row in lab.run_json("cluster", "list")}


def test_init_prefers_a_partition_with_gpus_and_keeps_within_its_time_limit(make_lab):
    lab = make_lab(1, extra_conf=PARTITIONS)
    lab.run_command("scontrol", "update", "partitionname=lab", "state=down")

    (created,) = lab.run_json("cluster", "init", "here")

    assert (created["profile"]["default_partition"], created["profile"]["default_time_limit"]) == ("gpu", "01:30:00")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["init", "../x"], "cannot name a cluster"),
        (["init", "x", "--partition", "labb"], "there is no partition `labb`"),
        (["init", "x", "--ssh", "login", "--root", "~/x"], "Make it absolute"),
        (["setup", "--cluster", "lab"], "needs no set-up"),
    ],
)
def test_wrong_usage(lab, arguments, message):
    result = lab.run_cli("cluster", *arguments, check=False)

    assert result.returncode == 2 and message in result.stderr


@pytest.mark.parametrize(
    "text",
    [
        "# ours\npath:\n  - /old\n  - /older\n# keep\ndefault_time_limit: 4:00:00  # too\npython: /old",
        "\ufeff# ours\r\npython: >\r\n  /old\r\n# keep\r\npath: [/old,\r\n /older]\r\n"
        "default_time_limit: 4:00:00  # too\r\n",
        "# ours\n# keep\ndefault_time_limit: 4:00:00  # too\n",
    ],
)
def test_setting_keys_keeps_the_rest_of_the_file(tmp_path, text):
    file = tmp_path / "site.yaml"
    file.write_bytes(text.encode())

    profiles.update_profile(file, None, {"python": "/new", "path": ["/a"]})

    assert file.read_text().startswith("# ours\n# keep\ndefault_time_limit: 4:00:00  # too\n")
    assert yaml.safe_load(file.read_text()).keys() == {"python", "path", "default_time_limit"}
    cluster = load_cluster(str(file), cwd=tmp_path, env={})
    assert (cluster.python, cluster.path) == ("/new", ("/a",))
