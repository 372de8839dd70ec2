"""Two jobs share a deployment only when nothing that can affect a result differs."""

from hypothesis import given, settings
from hypothesis import strategies as st

from orchestrator.model.records import replace
from orchestrator.planner.fingerprint import compute_deployment_digest
from tests.support.jobs import merge_layers
from tests.support.planning import DISAGGREGATED_ROLES, make_recipe, plan_recipe

BASE_JOB = {
    "recipe": make_recipe(roles=DISAGGREGATED_ROLES, frontend={"enable_multiple_frontends": True}),
    "cluster": {"configs_dir": "/site/configs"},
    "env": {"PATH": "/usr/bin"},
    "request": {},
}


def nest_value(path, value):
    for key in reversed(path.split(".")):
        value = {key: value}
    return value


SIGNIFICANT_KEYS = {
    "recipe.model.path": "/models/other",
    "recipe.model.container": "/images/other.sqsh",
    "recipe.model.stage_dir": "/raid",
    "recipe.engine": "vllm",
    "recipe.resources.gpus_per_node": 4,
    "recipe.resources.gpu_type": "b200",
    "recipe.resources.het_jobs": True,
    "recipe.roles.prefill.workers": 2,
    "recipe.roles.prefill.args.mem-fraction-static": 0.8,
    "recipe.roles.prefill.kv_events": True,
    "recipe.roles.prefill.container": "other:1",
    "recipe.roles.prefill.srun_options.cpu-bind": "none",
    "recipe.roles.decode.nodes": 2,
    "recipe.roles.decode.gpus": 2,
    "recipe.roles.decode.env.NCCL_DEBUG": "INFO",
    "recipe.roles.decode.extra_args": ["--fast"],
    "recipe.roles.decode.restart": "always",
    "recipe.roles.decode.critical": False,
    "recipe.frontend.args.router-mode": "kv",
    "recipe.frontend.env.DYN_TOKENIZER": "fast",
    "recipe.frontend.nginx_session_affinity": True,
    "recipe.frontend.nginx_container": "nginx:1.29",
    "recipe.frontend.numa_bind": True,
    "recipe.dynamo.source.pypi": "1.6.1",
    "recipe.dynamo.request_plane": "nats",
    "recipe.dynamo.event_plane": "zmq",
    "recipe.environment.SGLANG_SIMULATE_ACC_LEN": "3",
    "recipe.extra_mount": ["/a:/b"],
    "recipe.container_mounts": {"/c": "/d"},
    "recipe.setup_script": "fix.sh",
    "recipe.host_setup.commands": ["nvidia-smi -lgc 1000"],
    "recipe.services": [{"name": "beside", "command": ["busy"]}],
    "recipe.observability.enabled": True,
    "recipe.slurm.partition": "other",
    "recipe.slurm.account": "other",
    "recipe.slurm.time_limit": "02:00:00",
    "recipe.sbatch_directives.constraint": "fast",
    "recipe.srun_options.mpi": "none",
    "recipe.benchmark.placement.node": "dedicated",
    "cluster.default_mounts": {"/e": "/f"},
    "cluster.default_bash_preamble": "ulimit -l unlimited",
    "cluster.exclude_nodes": ["n1"],
    "cluster.use_exclusive_sbatch_directive": True,
}
INSIGNIFICANT_KEYS = {
    "recipe.name": "another",
    "recipe.model.precision": "fp4",
    "recipe.benchmark.isl": 8192,
    "recipe.benchmark.concurrencies": [1, 64],
    "recipe.benchmark.req_rate": 2,
    "recipe.health_check.max_attempts": 9,
    "recipe.policy.max_failed_share": 0.1,
    "env.RUNNER_NAME": "runner-2",
}


def compute_digest(paths):
    job = merge_layers(BASE_JOB, *(nest_value(path, (SIGNIFICANT_KEYS | INSIGNIFICANT_KEYS)[path]) for path in paths))
    plan = plan_recipe(job["recipe"], job["cluster"], job["env"], **job["request"])
    return compute_deployment_digest(plan)


def test_each_key_alone_changes_it():
    digests = {path: compute_digest([path]) for path in SIGNIFICANT_KEYS} | {"nothing": compute_digest([])}

    assert len(set(digests.values())) == len(digests)


@settings(max_examples=60, derandomize=True, deadline=None, database=None)
@given(
    st.lists(st.sampled_from(sorted(SIGNIFICANT_KEYS)), min_size=1, max_size=8, unique=True),
    st.lists(st.sampled_from(sorted(INSIGNIFICANT_KEYS)), unique=True),
)
def test_a_key_matters_or_not_whatever_else_is_set(paths, insignificant_paths):
    others = paths[1:]

    assert compute_digest(paths) != compute_digest(others)
    assert compute_digest(others + insignificant_paths) == compute_digest(others)
    assert compute_digest(others[::-1]) == compute_digest(others)


def test_a_rehearsal_never_shares_with_a_real_job():
    document = make_recipe(engine={"type": "mocker", "enable_prefix_caching": False})
    real = plan_recipe(document)

    assert compute_deployment_digest(real) != compute_deployment_digest(replace(real, rehearsal=True))
