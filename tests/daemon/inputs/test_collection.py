"""The digest of a job's inputs changes with every input, and with nothing else."""

import asyncio
import os
import shutil
from pathlib import Path

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.recipes import load_text
from orchestrator.daemon.inputs import trees
from orchestrator.daemon.inputs.collection import collect_inputs
from orchestrator.daemon.inputs.records import describe_difference
from orchestrator.daemon.storage.job_record import JobSpec, SubmittedRecipe
from orchestrator.host.local import LocalHost
from orchestrator.model.prepared import PreparedArtifacts, PreparedImage, PreparedModel
from orchestrator.model.records import replace
from orchestrator.planner.planning import build_plan
from orchestrator.planner.request import PlanRequest
from tests.support.jobs import merge_layers
from tests.support.planning import make_recipe
from tests.support.wait import wait_until

FILES = {
    "model/config.json": "{}",
    "model/weights.safetensors": "0000",
    "draft/config.json": "{}",
    "configs/setup.sh": "pip install a",
    "configs/deepep.json": "{}",
    "code/engine/__init__.py": "",
    "code/engine/outputs/table.json": "{}",
    "code/mem_cache/radix.py": "size = 1",
    "scratch/results/prompts.jsonl": "{}",
    "tools/run.sh": '. "$(dirname "$0")/lib.sh"\npython3 client.py --shard $CI_NODE_INDEX >> /scratch/run.txt',
    "tools/lib.sh": "true",
    "tools/client.py": "import helper\nprompts = Path(__file__).parent / 'prompts'",
    "tools/helper.py": "size = 1",
}
DEPLOYMENT_CHANGES = {
    "write model/config.json",
    "write model/weights.safetensors",
    "write draft/config.json",
    "write configs/setup.sh",
    "write configs/deepep.json",
    "write code/engine/added.py",
    "write code/engine/outputs/table.json",
    "write code/mem_cache/radix.py",
    "delete code/engine/__init__.py",
    *(f"set {name}" for name in ("NCCL_ALGO", "CUBLAS_WORKSPACE_CONFIG", "RCCL_MSCCL_ENABLE", "PYTHONPATH")),
    *(f"set {name}" for name in ("PATH", "HF_TOKEN", "UNHEARD_OF")),
    *(f"profile {key}" for key in ("env", "network_interface", "python")),
    *(f"version {name}" for name in ("image", "model", "draft")),
}
BENCHMARK_CHANGES = {"set CI_NODE_INDEX", "write scratch/results/prompts.jsonl"}
IRRELEVANT_CHANGES = {
    *(f"set {name}" for name in ("SHLVL", "PWD", "SSH_CONNECTION", "TMUX_PANE", "XDG_SESSION_ID", "HOSTNAME")),
    *(f"set {name}" for name in ("GITHUB_RUN_ID", "CI_JOB_ID", "BUILD_NUMBER", "SLURM_UMASK", "_")),
    *(f"set {name}" for name in ("PYENV_SHELL", "PYENV_VIRTUALENV_INIT", "CONDA_SHLVL", "MANPATH")),
    "touch code/mem_cache/radix.py",
    "touch tools/run.sh",
    "write code/engine/__pycache__/a.pyc",
    "write code/.git/index",
    "write code/logs/worker.txt",
    "write code/engine/debug.log",
    "write configs/dg-1021/kernel/code.cu",
    "write configs/flashinfer-cache/a/b.so",
    "write scratch/run.txt",
    "write scratch/results/earlier.json",
    "write scratch/jobs/a/job.json",
    "write hub/models--other/blob",
    "profile limits",
}
PROFILE_VALUES = {
    "env": {"UCX_TLS": "rc"},
    "network_interface": "ib0",
    "python": "/opt/python",
    "limits": {"max_jobs": 3},
}


def write_files(root, files):
    for name, text in files.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(text)


def collect_recipe_inputs(document, root, profile=None, env=None, versions=None):
    (variant,) = load_text(yaml.safe_dump(document), name="recipe.yaml")
    cluster = ClusterConfig.from_data(
        {"configs_dir": f"{root}/configs", "jobs_dir": f"{root}/scratch/jobs"} | (profile or {})
    )
    env, versions = {"PATH": "/usr/bin"} | (env or {}), versions or {}
    planned = build_plan(variant, cluster, PlanRequest(env=env, cwd=str(root)))
    spec = JobSpec(
        plan=planned,
        source=SubmittedRecipe(text=""),
        resolved=variant.recipe.data(nulls=False),
        cluster=cluster.data(),
        cwd=str(root),
    )
    prepared = PreparedArtifacts(
        images=dict.fromkeys(planned.images, PreparedImage(path="", digest=versions.get("image", "sha256:1"))),
        model_revision=versions.get("model"),
        extra_models=(PreparedModel(source="hf:a/b", revision=versions.get("draft", "1"), path="", cache=""),),
    )
    return asyncio.run(collect_inputs(spec, env, prepared, LocalHost()))


def create_container_recipe(root):
    names = ("code", "draft", "scratch", "tools")
    arguments = {"speculative-draft-model-path": "/draft", "deepep-config": "/configs/deepep.json"}
    return make_recipe(
        model={"path": f"{root}/model"},
        roles={"agg": {"nodes": 1, "workers": 1, "args": arguments, "env": {"DG_CACHE_DIR": "/configs/dg-1021"}}},
        setup_script="setup.sh",
        extra_mount=[*(f"{root}/{name}:/{name}" for name in names), f"{root}/hub:/hf_hub_cache"],
        benchmark={"type": "custom", "command": "bash /tools/run.sh /scratch/results/prompts.jsonl"},
    )


def collect_after_changes(root, changes):
    """Rewrites every file, as a fresh checkout does."""
    shutil.rmtree(root, ignore_errors=True)
    write_files(root, FILES)
    env, profile, versions = {}, {}, {}
    for action, name in map(str.split, changes):
        match action:
            case "write":
                write_files(root, {name: FILES.get(name, "")[:-1] + "#"})
            case "delete":
                (root / name).unlink()
            case "touch":
                os.utime(root / name, (1, 1))
            case "set":
                env[name] = "changed-value"
            case "profile":
                profile[name] = PROFILE_VALUES[name]
            case "version":
                versions[name] = "changed-value"
    return collect_recipe_inputs(create_container_recipe(root), root, profile, env, versions)


def get_deployment_digests(inputs):
    return {key: entry.digest for key, entry in inputs.deployment.items()}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    return tmp_path_factory.mktemp("inputs") / "root"


@pytest.mark.parametrize("change", sorted(DEPLOYMENT_CHANGES | BENCHMARK_CHANGES))
def test_each_input_is_named_without_its_value(root, change):
    before, after = collect_after_changes(root, []), collect_after_changes(root, [change])

    difference = describe_difference(before, after)

    action, name = change.split()
    assert (name.split("/")[0] if action != "version" else "has changed") in difference
    assert "changed-value" not in difference
    assert (get_deployment_digests(before) != get_deployment_digests(after)) == (change in DEPLOYMENT_CHANGES)


@settings(max_examples=25, derandomize=True, deadline=None, database=None)
@given(
    changes=st.lists(
        st.sampled_from(sorted(DEPLOYMENT_CHANGES | BENCHMARK_CHANGES)), min_size=1, max_size=5, unique=True
    ),
    irrelevant=st.lists(st.sampled_from(sorted(IRRELEVANT_CHANGES)), unique=True),
)
def test_an_input_changes_the_digest_and_nothing_else_does(root, changes, irrelevant):
    before = collect_after_changes(root, changes[1:])

    assert describe_difference(before, collect_after_changes(root, changes[1:] + irrelevant)) == ""
    assert describe_difference(before, collect_after_changes(root, changes + irrelevant)) != ""


def test_all_irrelevant_changes_together_leave_the_digest(root):
    before = collect_after_changes(root, [])
    assert describe_difference(before, collect_after_changes(root, sorted(IRRELEVANT_CHANGES))) == ""


@pytest.mark.parametrize(
    ("name", "matters"),
    [
        *((f"tools/{name}", True) for name in ("run.sh", "lib.sh", "client.py", "helper.py")),
        *((name, True) for name in ("code/mem_cache/radix.py", "configs/setup.sh", "my data/set.jsonl")),
        *((f"venv/lib/python3.12/site-packages/{name}", True) for name in ("sglang/a.py", "b-2.dist-info/RECORD")),
        *((name, True) for name in ("sglang/__init__.py", "results/trace.jsonl", "tools/prompts/a.txt")),
        *((name, False) for name in ("tools/unrelated.py", "notes.txt", "summary.json", "configs/deepep.json")),
    ],
)
def test_outside_a_container_the_files_that_commands_name_are_inputs(tmp_path, name, matters):
    write_files(tmp_path, FILES | {"venv/bin/python3": "", "venv/lib/python3.12/site-packages/sglang/a.py": ""})
    command = "bash tools/run.sh './my data/set.jsonl' --output-file summary.json --traces results"
    document = make_recipe(
        model={"path": f"{tmp_path}/model", "container": "none"},
        setup_script="setup.sh",
        benchmark={"type": "custom", "command": command},
    )
    document = merge_layers(document, {"dynamo": {"source": None, "install": False}})
    env = {"PYTHONPATH": f"{tmp_path}/code", "PATH": f"{tmp_path}/venv/bin:/usr/bin"}
    before = collect_recipe_inputs(document, tmp_path, env=env)

    write_files(tmp_path, {name: "changed"})

    assert bool(describe_difference(before, collect_recipe_inputs(document, tmp_path, env=env))) == matters


def collect_command_inputs(root, command, env=None):
    document = make_recipe(
        model={"path": f"{root}/model", "container": "none"}, benchmark={"type": "custom", "command": command}
    )
    return collect_recipe_inputs(merge_layers(document, {"dynamo": {"source": None, "install": False}}), root, env=env)


@pytest.mark.parametrize(
    ("command", "name", "matters"),
    [
        ("cat shard_*.jsonl", "shard_1.jsonl", True),
        ("cat shard_*.jsonl", "shard_9.jsonl", True),
        ("cat shard_*.jsonl", "other.jsonl", False),
        ('for n in 1 2; do client "shard_${n}.jsonl"; done', "shard_1.jsonl", True),
        ('for n in 1 2; do client shard_"$n".jsonl; done', "shard_1.jsonl", True),
        ("python3 tools/format.py", "tools/part_1.csv", True),
        ("client --config tools/conf.yaml", "rows.jsonl", True),
        ("client --config tools/conf.yaml", "tools/traces/a.jsonl", True),
        ("client --config tools/conf.yaml", "runs/a/b.json", False),
        ("source tools/settings", "rows.jsonl", True),
        ("for n in 1 2; do client > run_$n.json; done; cat run_*.json", "run_1.json", False),
        ("client; cat results/*.json result_*.json", "results/1.json", False),
        ("client; cat results/*.json result_*.json", "result_1.json", False),
    ],
)
def test_files_that_a_pattern_or_a_configuration_names_are_inputs(tmp_path, command, name, matters):
    files = {
        "tools/format.py": 'open(f"{here}/part_{index}.csv")',
        "tools/conf.yaml": "dataset: rows.jsonl\ntraces: ./traces\noutput_dir: runs/a",
        "tools/settings": "DATA=rows.jsonl",
        "tools/traces/a.jsonl": "",
        "runs/a/a.json": "",
    }
    write_files(tmp_path, FILES | files | {"shard_1.jsonl": "", "tools/part_1.csv": "", "rows.jsonl": ""})
    before = collect_command_inputs(tmp_path, command)

    write_files(tmp_path, {name: "changed"})

    assert bool(describe_difference(before, collect_command_inputs(tmp_path, command))) == matters


@pytest.mark.parametrize("command", ["client --request-log rows.jsonl", "[ -f rows.jsonl ] || generate > rows.jsonl"])
def test_an_apparent_output_is_an_input_unless_the_job_wrote_it(tmp_path, command):
    write_files(tmp_path, FILES | {"rows.jsonl": ""})
    running = collect_command_inputs(tmp_path, command)
    ended = replace(running, verified_attempt=1)

    write_files(tmp_path, {"rows.jsonl": "changed"})
    current = collect_command_inputs(tmp_path, command)

    assert describe_difference(ended, current) == f"{tmp_path}/rows.jsonl has changed"
    assert not describe_difference(replace(ended, outputs=(f"{tmp_path}/rows.jsonl",)), current)
    assert not describe_difference(running, current)


@pytest.mark.parametrize(
    ("command", "name", "matters"),
    [
        *(("client", name, True) for name in ("PROMPT_LEN", "PROMPTS")),
        *((f"client ${name}", name, True) for name in ("TEMP", "WINDOW", "HOST", "PROMPT", "LINES")),
        *(("client", name, False) for name in ("TEMP", "WINDOW", "HOST", "PROMPT_COMMAND", "LANG")),
    ],
)
def test_a_parameter_is_not_taken_for_a_session_variable(tmp_path, command, name, matters):
    write_files(tmp_path, FILES)
    before, after = (collect_command_inputs(tmp_path, command, {name: value}) for value in ("1", "2"))
    assert bool(describe_difference(before, after)) == matters


def test_a_mount_over_the_limit_is_never_equal_unless_it_is_ignored(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "MAX_ENTRY_COUNT", 20)
    write_files(tmp_path, FILES | {f"scratch/{index}": "" for index in range(21)})
    document = create_container_recipe(tmp_path)

    inputs = collect_recipe_inputs(document, tmp_path)
    assert inputs.fingerprint is None
    assert f"{tmp_path}/scratch has more than 20 entries" in describe_difference(inputs, inputs)

    document["policy"] = {"ignored_inputs": [f"{tmp_path}/scratch"]}
    before = collect_recipe_inputs(document, tmp_path)
    assert before.fingerprint and not describe_difference(before, collect_recipe_inputs(document, tmp_path))
    write_files(tmp_path, {"scratch/results/prompts.jsonl": "changed"})
    assert "prompts.jsonl has changed" in describe_difference(before, collect_recipe_inputs(document, tmp_path))


def test_a_model_that_the_login_node_cannot_see_is_never_equal(tmp_path):
    inputs = collect_recipe_inputs(make_recipe(model={"path": "/absent/model"}), tmp_path)
    assert "/absent/model cannot be read" in describe_difference(inputs, inputs)


def test_a_large_tree_is_compared_by_size_and_time(tmp_path, monkeypatch):
    monkeypatch.setattr(trees, "MAX_HASHED_FILE_COUNT", 1)
    write_files(tmp_path, {"a": "1", "b": "2"})
    tree = trees.TreeScanSpec(path=str(tmp_path))
    before = trees.compute_tree_digest(tree)
    assert trees.compute_tree_digest(tree) == before

    os.utime(tmp_path / "a", (1, 1))

    assert trees.compute_tree_digest(tree).digest != before.digest


def test_links_are_followed_and_odd_entries_are_tolerated(tmp_path):
    write_files(tmp_path, {"mount/a.py": "", "target/b.py": "1", os.fsdecode(b"mount/\xff"): ""})
    for name, target in {"link": "../target", "loop": ".", "dangling": "absent", "self": "self"}.items():
        Path(tmp_path, "mount", name).symlink_to(target)
    os.mkfifo(tmp_path / "mount/pipe")
    tree = trees.TreeScanSpec(path=f"{tmp_path}/mount")
    before = trees.compute_tree_digest(tree)

    write_files(tmp_path, {"target/b.py": "2"})

    assert before.digest and trees.compute_tree_digest(tree).digest not in ("", before.digest)


def test_another_hard_link_to_an_installed_file_is_no_change(tmp_path):
    write_files(tmp_path, {"cache/a.py": "", "mount/b.py": ""})
    os.link(tmp_path / "cache/a.py", tmp_path / "mount/a.py")
    tree = trees.TreeScanSpec(path=f"{tmp_path}/mount")
    before, earlier_ctime_ns = trees.compute_tree_digest(tree), (tmp_path / "mount/a.py").stat().st_ctime_ns

    def link_again():
        os.link(tmp_path / "cache/a.py", tmp_path / "other.py")
        (tmp_path / "other.py").unlink()
        return (tmp_path / "mount/a.py").stat().st_ctime_ns > earlier_ctime_ns

    wait_until(link_again)

    assert trees.compute_tree_digest(tree) == before
