"""Each key of srt-slurm is supported, refused by name or reported as having no effect. None is called unknown."""

from pathlib import Path

import pytest
import yaml

from orchestrator.config.cluster_loader import load_cluster
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.problems import ConfigError
from orchestrator.config.recipes import Rejected, load_text, to_schema_2
from orchestrator.config.validation.schema_validator import SchemaValidator
from orchestrator.config.validation.unsupported_keys import CLUSTER_KEYS, check_unsupported_keys
from orchestrator.config.yaml_reader import read_document
from tests.support.jobs import merge_layers
from tests.support.planning import make_recipe
from tests.support.recipes import SCHEMA_2, get_load_error

KEYS = yaml.safe_load(Path(__file__).with_name("srt_slurm_keys.yaml").read_text())
LIST_BLOCKS = ("services", "metrics")
REFUSED_KEYS = {
    "recipe": {"chaos", "engine.failover"},
    "cluster": set(),
}
IGNORED_KEYS = {
    "recipe": {
        *("benchmark.dataset_cache_dir", "benchmark.sweep", "enable_config_dump", "engine.gpu_type", "output"),
        *("profiling.detailed_trace_annotation", "profiling.nsys_extract_output_file", "profiling.nsys_extract_tables"),
        "reporting",
        *(f"observability.nsys.{key}" for key in KEYS["recipe"]["observability.nsys"].split()),
        *(f"observability.tachometer.{key}" for key in ("binary_path", "compaction_threads", "extra_metadata")),
        *(f"observability.tachometer.{key}" for key in ("shutdown_grace_secs", "storage_subdir", "sync_interval_secs")),
    },
    "cluster": {
        *("cloud", "docker_args", "docker_gpus", "port_bases", "release_nodes_before_postprocess"),
        *("reporting", "telemetry"),
    },
}


def list_key_paths(kind):
    return [f"{block}.{key}".lstrip(".") for block, keys in KEYS[kind].items() for key in keys.split()]


def nest_value(path):
    """The value is valid for few keys, but an invalid value is reported under another rule than an unknown key."""
    value = 7
    for key in reversed(path.split(".")):
        value = {key: [value] if key in LIST_BLOCKS else value}
    return value


def list_recipe_problems(path):
    tree = merge_layers(make_recipe(), nest_value(path) if path not in ("schema", "sweep") else {})
    (variant,) = load_text(yaml.safe_dump(tree), name="recipe.yaml")
    if isinstance(variant, Rejected):
        # An invalid value hides the warnings, which `to_schema_2` still returns.
        return [*variant.error.problems, *to_schema_2(read_document(yaml.safe_dump(tree), "r").tree, 2)[1]]
    return variant.problems


def list_cluster_problems(path):
    tree = read_document(yaml.safe_dump(nest_value(path)), "c").tree
    tree, problems = check_unsupported_keys(tree, CLUSTER_KEYS)
    return [*problems, *SchemaValidator(tree, ClusterConfig, {}).problems]


@pytest.mark.parametrize(
    ("kind", "list_problems"), [("recipe", list_recipe_problems), ("cluster", list_cluster_problems)]
)
def test_each_key_is_supported_unless_it_is_listed_here(kind, list_problems):
    unknown, refused, ignored = set(), set(), set()
    for path in list_key_paths(kind):
        for problem in list_problems(path):
            if problem.rule == "unknown-key":
                unknown.add(path)
            elif problem.message == f"`{path}` is not supported":
                refused.add(path)
            elif problem.message == f"`{path}` has no effect":
                ignored.add(path)

    assert (unknown, refused, ignored) == (set(), REFUSED_KEYS[kind], IGNORED_KEYS[kind])


def test_a_docker_launcher_is_refused(tmp_path):
    file = tmp_path / "cluster.yaml"
    file.write_text("launcher: slurm\ngpus_per_node: 8\n")
    assert load_cluster(str(file), cwd=tmp_path, env={}).warnings == ()

    file.write_text("launcher: docker\n")
    with pytest.raises(ConfigError, match=r"cluster.yaml:1: `launcher: docker` is not supported"):
        load_cluster(str(file), cwd=tmp_path, env={})


def test_all_refusals_of_a_recipe_come_at_once():
    edits = ["chaos.seed=1", "services=[{name: weights, type: gms}]", "engine.failover.shadow_engines=1"]
    error = get_load_error(SCHEMA_2, *edits, "benchmark.ols=1")

    assert "4 errors" in error and error.count("is not supported") == 3
