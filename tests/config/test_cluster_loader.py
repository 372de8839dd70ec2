"""Finding and reading a cluster file."""

import json

import pytest

from orchestrator.config.cluster_loader import get_clusters_directory, load_cluster
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.model.errors import SlurmserveError


def write_file(file, text):
    file.parent.mkdir(parents=True, exist_ok=True)
    file.write_text(text)


def test_cluster_file_lookup_order(tmp_path):
    cwd, env = tmp_path / "a/b", {"HOME": str(tmp_path)}
    cwd.mkdir(parents=True)

    def load_account(name=None, **variables):
        return load_cluster(name, cwd=cwd, env=env | variables).default_account

    assert load_account() is None
    write_file(tmp_path / "srtslurm.yaml", "default_account: parent")
    write_file(tmp_path / "srtslurm_config.yaml", "default_account: srtslurm_config")
    write_file(get_clusters_directory(env) / "h100.yaml", "default_account: saved")
    srtslurm_env = {"SRTSLURM_CONFIG": str(tmp_path / "srtslurm_config.yaml")}
    assert (load_account(), load_account(**srtslurm_env)) == ("parent", "srtslurm_config")
    assert load_account(SLURMSERVE_CLUSTER="h100", **srtslurm_env) == "saved"
    assert load_account("../../srtslurm_config.yaml", SLURMSERVE_CLUSTER="h100") == "srtslurm_config"
    with pytest.raises(SlurmserveError, match="Did you mean `gb300`"):
        load_account("GB-300")


def test_paths_become_absolute_and_survive_json(tmp_path):
    text = "jobs_dir: $SHARED/jobs\nrule_dirs: [rules]\ncontainers: {a: ./a.sqsh, b: org/b}\npolicy: {waive: [x]}"
    write_file(tmp_path / "site/mine.yaml", "\ufeff" + text.replace("\n", "\r\n"))
    cluster = load_cluster("site/mine.yaml", cwd=tmp_path, env={"SHARED": "/shared"})
    assert (cluster.cluster, cluster.jobs_dir, cluster.images_dir) == ("mine", "/shared/jobs", "/shared/images")
    assert cluster.containers == {"a": f"{tmp_path}/site/a.sqsh", "b": "org/b"}
    assert cluster.build_site_settings().rule_dirs == (f"{tmp_path}/site/rules",)
    assert ClusterConfig.from_data(json.loads(json.dumps(cluster.data()))).data() == cluster.data()


def test_an_srt_slurm_checkout_is_adopted(tmp_path):
    for directory in ("configs", "benchmarks"):
        (tmp_path / directory).mkdir()
    write_file(tmp_path / "srtslurm.yaml", "default_time_limit: 4:00:00\ngpus_per_node: '8'\ncloud: {bucket: b}")
    cluster = load_cluster(None, cwd=tmp_path, env={})
    assert (cluster.default_time_limit, cluster.gpus_per_node) == ("4:00:00", 8)
    assert cluster.path == (cluster.configs_dir,) == (f"{tmp_path}/configs",)
    assert cluster.default_mounts == {f"{tmp_path}/benchmarks": "/benchmarks"}
    assert cluster.warnings == (f"{tmp_path}/srtslurm.yaml:3: `cloud` has no effect",)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("gpus_per_node: 8\ndefault_acount: a", "c.yaml:2: unknown key `default_acount`.*\n.*`default_account`"),
        ("runtime: docker\nlimits: {max_jobs: 0}", "2 errors"),
        ("jobs_dir: $NOWHERE/jobs", r"c.yaml:1: `jobs_dir` uses \$NOWHERE"),
        ("ssh: login", "`jobs_dir` is needed"),
        ("ssh: login\njobs_dir: ~/jobs", "Make it absolute"),
        ("warnings: [a]", "unknown key"),
    ],
)
def test_invalid_cluster_files_are_rejected(tmp_path, text, message):
    write_file(tmp_path / "c.yaml", text)
    with pytest.raises(SlurmserveError, match=message):
        load_cluster("c.yaml", cwd=tmp_path, env={})
