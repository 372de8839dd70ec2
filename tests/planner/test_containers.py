"""Mounts, pinned snapshots, srun options and the client's target, as srt-slurm has them."""

import pytest

from orchestrator.engines.errors import PlanError
from orchestrator.images.models import find_recipe_hub_cache
from orchestrator.slurm.containers.sharing import share_containers
from tests.support.planning import index_steps, make_agg_roles, make_recipe, parse_argv, plan_recipe, preview_recipe

COMMIT, OTHER_COMMIT = "a" * 40, "b" * 40
CUSTOM = {"type": "custom", "command": "true"}
GATEWAY = {"name": "gateway", "command": ["gateway"], "readiness": {"http": {"port": 9000}}}


@pytest.mark.parametrize(
    ("identity", "args", "expected"),
    [
        ({"revision": COMMIT}, {}, COMMIT),
        ({"repo": "Team/Main", "revision": COMMIT}, {}, COMMIT),
        ({"revision": COMMIT}, {"revision": OTHER_COMMIT}, OTHER_COMMIT),
        ({"repo": "team/base-model", "revision": COMMIT}, {}, None),
        ({"revision": "abc123"}, {}, None),
    ],
)
def test_a_full_commit_in_identity_pins_the_hub_model(identity, args, expected):
    recipe = make_recipe(model={"path": "hf:team/main"}, identity={"model": identity}, roles=make_agg_roles(args=args))

    assert plan_recipe(recipe).model.revision == expected


def test_a_snapshot_path_selects_the_revision_and_the_cache():
    path = f"/cache/models--team--main/snapshots/{COMMIT}"
    recipe = make_recipe(model={"path": "hf:team/main", "hf_snapshot_path": path}, extra_mount=["/shared/hub:/cache"])

    plan = plan_recipe(recipe)

    assert (plan.model.revision, find_recipe_hub_cache(plan)) == (COMMIT, "/shared/hub")
    assert parse_argv(index_steps(plan)["agg-0"].argv)["model-path"] == [path]
    with pytest.raises(PlanError, match="is not a snapshot of hf:team/other"):
        plan_recipe(make_recipe(model={"path": "hf:team/other", "hf_snapshot_path": path}))


@pytest.mark.parametrize(
    ("role_env", "inherited", "expected"),
    [
        ({}, "/mnt/hub/", "/shared/hub"),
        ({"HF_HOME": "/home-cache"}, "/mnt/hub/", "/shared/hub"),
        ({"HF_HOME": "/home-cache"}, "/unmounted", "/shared/home/hub"),
        ({}, "/unmounted", None),
    ],
)
def test_an_inherited_hub_cache_is_a_container_path(role_env, inherited, expected):
    cluster = {"default_mounts": {"/shared/hub": "/mnt/hub/", "/shared/home": "/home-cache"}}
    plan = plan_recipe(make_recipe(model={"path": "hf:team/main"}, roles=make_agg_roles(env=role_env)), cluster)

    assert find_recipe_hub_cache(plan, {"HF_HUB_CACHE": inherited}) == expected


def test_a_local_snapshot_is_read_through_its_repository():
    plan = preview_recipe(make_recipe(model={"path": f"/hub/models--team--main/snapshots/{COMMIT}"}))

    worker = index_steps(plan)["agg-0"]
    [repository] = (mount.target for mount in worker.container.mounts if mount.source == "/hub/models--team--main")
    assert parse_argv(worker.argv)["model-path"] == [f"{repository}/snapshots/{COMMIT}"]


def test_srun_options_reach_every_step_but_the_host_tasks():
    recipe = make_recipe(
        srun_options={"cpu-bind": "none"}, services=[GATEWAY], host_setup={"commands": ["true"]}, benchmark=CUSTOM
    )

    steps = plan_recipe(recipe).all_steps

    assert {step.role for step in steps} >= {"frontend", "service", "agg", "client"}
    assert {step.role for step in steps if "cpu-bind" not in step.srun_options} - {"exporter"} == {"host-setup"}


@pytest.mark.parametrize(
    ("keys", "cluster", "expected_count"),
    [({}, {}, 2), ({"reuse_container": True}, {}, 1), ({}, {"default_reuse_container": True}, 1)],
)
def test_reuse_container_gives_the_client_the_workers_filesystem(keys, cluster, expected_count):
    plan = share_containers(plan_recipe(make_recipe(benchmark=CUSTOM, setup_script="setup.sh", **keys), cluster))

    assert sum(step.role == "container" and step.container.image == "model" for step in plan.steps) == expected_count


def test_a_target_service_receives_the_requests_of_every_client():
    custom, built_in = (
        preview_recipe(make_recipe(services=[GATEWAY], benchmark=keys | {"target_service": "gateway"})).benchmark
        for keys in (CUSTOM, {})
    )

    assert custom.points[0].step.env["SLURMSERVE_URL"] == built_in.params["url"] == "http://10.0.0.1:9000"
    with pytest.raises(PlanError, match="Choose one of: gateway"):
        plan_recipe(make_recipe(services=[GATEWAY], benchmark={"target_service": "gatway"}))


def test_an_evaluation_command_gets_none_of_the_benchmarks_variables():
    keys = {"environment": {"HF_HUB_OFFLINE": "1"}, "benchmark": {"env": {"CONC": "9"}}}
    recipe = make_recipe(post_eval={"command": ["evaluate"]}, **keys)

    env = plan_recipe(recipe, env={"RUN_EVAL": "true"}).benchmark.points[-1].step.env

    assert env.keys().isdisjoint(("HF_HUB_OFFLINE", "CONC", "IS_MULTINODE"))
    assert (env["MODEL_NAME"], env["EVAL_CONC"]) == ("llama", "4")
