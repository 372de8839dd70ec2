"""What surrounds the workers: the allocation, images and mounts, services, and the benchmark."""

import json

import pytest

from orchestrator.engines.errors import PlanError
from orchestrator.model.codec import decode_json, encode_json
from orchestrator.model.plan import ContainerMount, DynamoInstallSpec, Plan
from tests.support.planning import (
    DISAGGREGATED_ROLES,
    index_steps,
    make_recipe,
    parse_argv,
    plan_recipe,
    preview_recipe,
)

CUSTOM_BENCHMARK = {"type": "custom", "command": "run.sh"}


def test_the_allocation_and_its_steps_ask_for_memory_and_all_cpus():
    plan = plan_recipe(make_recipe())

    assert plan.sbatch[0]["mem"] == "0"
    assert all(step.srun_options == {"mem": "0", "whole": ""} for step in plan.steps)
    assert plan_recipe(make_recipe(), {"gpus_per_node": 16, "node_memory_gib": 100}).sbatch[0]["mem"] == "51200M"


def test_a_recipes_own_way_of_asking_for_memory_replaces_the_default():
    document = make_recipe(sbatch_directives={"mem-per-gpu": "9G"}, srun_options={"mem-per-cpu": "1G", "exact": ""})
    plan = plan_recipe(document, {"default_sbatch_directives": {"mem": "0"}})

    assert "mem" not in plan.sbatch[0]
    assert index_steps(plan)["agg-0"].srun_options == {"mem-per-cpu": "1G", "exact": ""}


def test_exclusions_add_up_and_segment_needs_a_slurm_that_has_it():
    document = make_recipe(sbatch_directives={"exclude": "n1", "segment": "2"})
    cluster = {"exclude_nodes": ["n[3-4]"], "default_sbatch_directives": {"exclude": "n2"}}
    plan = plan_recipe(document, cluster, {"RUNNER_NAME": "runner", "SLURM_ACCOUNT": "ours"}, segment=False)

    assert plan.sbatch[0].items() >= {"exclude": "n2,n1,n[3-4]", "job-name": "runner", "account": "ours"}.items()
    assert "segment" not in plan.sbatch[0]
    assert plan.warnings[0].endswith(": this Slurm has no --segment, so that directive is left out")


def test_mounts_expand_from_the_submitters_side():
    document = make_recipe(
        extra_mount=["$DATA/sets:/sets:ro", "~/cache:/cache", "near:/near"],
        container_mounts={"{log_dir}/run-{job_id}": "/run"},
        setup_script="fix.sh",
        srun_options={"container-workdir": "/near", "container-remap-root": ""},
    )
    env = {"DATA": "/data", "HOME": "/home/user", "INFMAX_WORKSPACE": "/work/space"}
    cluster = {"configs_dir": "/site/configs", "default_mounts": {"/site/cache": "/cache"}, "runtime": "apptainer"}

    worker = index_steps(preview_recipe(document, cluster, env))["agg-0"]

    assert {mount.target: mount.source for mount in worker.container.mounts} == {
        "/logs": "<logs>",
        "/model": "/models/llama",
        "/configs": "/site/configs",
        "/infmax-workspace": "/work/space",
        "/cache": "/home/user/cache",
        "/sets": "/data/sets",
        "/near": "/home/user/near",
        "/run": "<logs>/run-1000",
    }
    assert ContainerMount(source="/data/sets", target="/sets", read_only=True) in worker.container.mounts
    assert (worker.container.workdir, worker.container.setup_script) == ("/near", "/configs/fix.sh")
    assert not any("container" in option for option in worker.srun_options)


def test_each_role_has_its_image_with_dynamo_added_once():
    roles = DISAGGREGATED_ROLES | {"decode": DISAGGREGATED_ROLES["decode"] | {"container": "./decode.sqsh"}}
    document = make_recipe(roles=roles, dynamo={"source": {"pypi": None, "rev": "abc123"}}, benchmark=CUSTOM_BENCHMARK)
    plan = plan_recipe(document | {"setup_script": "fix.sh", "policy": {"setup": "baked"}}, {"configs_dir": "/site"})

    images = {name: plan.images[step.container.image] for name, step in index_steps(plan).items() if step.container}
    assert images["decode-0"].reference == "/home/user/decode.sqsh"
    assert images["prefill-0"] == images["frontend-0"] == plan.images[plan.benchmark.points[0].step.container.image]
    assert [(image.dynamo, image.baked_script) for image in plan.images.values()] == [
        (DynamoInstallSpec(kind="rev", value="abc123"), "/site/fix.sh")
    ] * 2
    assert decode_json(encode_json(plan), Plan) == plan


def test_an_external_etcd_gets_a_namespace_of_the_jobs_own():
    plan = preview_recipe(make_recipe(services=[{"name": "etcd", "type": "etcd", "external": "etcd.example:2379"}]))

    assert "etcd" not in index_steps(plan)
    assert (plan.serving.etcd_url, plan.serving.namespace) == ("http://etcd.example:2379", "job1000")
    assert {step.env["DYN_NAMESPACE"] for step in plan.steps if step.role != "exporter"} == {"job1000"}


def test_services_start_in_phases_and_in_order():
    services = [
        {"name": "late", "command": ["late", "{head_ip}", "{unknown}"]},
        {"name": "early", "command": ["early"], "start": "before_workers", "readiness": {"port": 9000}},
        {
            "name": "beside",
            "command": ["beside", "{worker_role}{worker_index}:{worker_gpus}"],
            "start": "before_workers",
            "placement": {"node": "agg", "per": "worker"},
        },
        {"name": "pooled", "command": ["pooled", "{index}", "{pool_ips}"], "nodes": 2},
    ]
    document = make_recipe(
        roles={"agg": {"nodes": 1, "workers": 2, "gpus": 2}}, services=services, environment={"A": "1"}
    )
    plan = index_steps(preview_recipe(document))

    assert plan["service-early"].after == plan["frontend-0"].after == ("etcd",)
    assert plan["service-beside.1"].after == ("service-early",)
    assert plan["agg-0"].after == ("service-beside.0", "service-beside.1")
    assert plan["service-late"].after == ("frontend-0",)
    assert plan["service-late"].argv == ("late", "10.0.0.1", "{unknown}")
    assert plan["service-beside.1"].argv == ("beside", "agg1:2,3")
    assert plan["service-beside.1"].env["CUDA_VISIBLE_DEVICES"] == "2,3"
    assert plan["service-pooled.1"].argv == ("pooled", "1", "10.0.0.2,10.0.0.3")
    assert "A" not in plan["service-late"].env and "ETCD_ENDPOINTS" in plan["service-late"].env


def make_listening_service(name, port):
    return {"name": name, "command": ["serve"], "readiness": {"port": port}}


@pytest.mark.parametrize(
    ("services", "message"),
    [
        (
            [make_listening_service("one", 9000), make_listening_service("two", 9000)],
            "service-one and service-two both listen on port 9000",
        ),
        ([make_listening_service("one", 8000)], "which is the public port"),
        ([{"name": "etcd", "type": "etcd", "enabled": False}], "which the recipe switches off"),
        ([{"name": "nats", "type": "nats", "options": {"size": 1}}], "option size of service nats"),
        ([{"name": "nats", "type": "nats", "options": {"max_payload_mb": "big"}}], "max_payload_mb is 'big'"),
        ([{"name": "one", "command": ["{worker_gpus}"]}], "has no value for it"),
        ([{"name": "one", "type": "mooncake-store", "command": ["x"]}], "has no master"),
    ],
)
def test_services_that_cannot_work_are_rejected(services, message):
    with pytest.raises(PlanError, match=rf"recipe\.yaml:\d+: .*{message}"):
        plan_recipe(make_recipe(services=services))


def test_a_custom_command_gets_the_deployments_addresses():
    document = make_recipe(
        roles=DISAGGREGATED_ROLES | {"decode": {"nodes": 2, "workers": 2}},
        frontend={"placement": {"node": "first_decode"}},
        environment={"A": "recipe", "B": "recipe"},
        benchmark=CUSTOM_BENCHMARK | {"env": {"B": "benchmark"}, "container_image": "client:1"},
    )
    plan = preview_recipe(document)

    [point] = plan.benchmark.points
    env, workers = point.step.env, [step for step in plan.steps if step.worker is not None]
    assert point.step.argv == ("bash", "-lc", "run.sh")
    assert plan.images[point.step.container.image].reference == "client:1"
    assert (env["SRT_FRONTEND_HOST"], env["SRT_FRONTEND_PORT"], env["A"], env["B"]) == (
        "10.0.0.2",
        "8000",
        "recipe",
        "benchmark",
    )
    assert env["SRT_DECODE_IPS"] == "10.0.0.2,10.0.0.3"
    assert env["SRT_PREFILL_ENDPOINTS"] == f"10.0.0.1:{workers[0].env['DYN_SYSTEM_PORT']}"
    assert env["AIPERF_SERVER_METRICS_URLS"].split(",") == [step.metrics_url for step in workers]


def test_points_keep_fractional_rates_and_have_unique_names():
    plan = plan_recipe(make_recipe(benchmark={"concurrencies": "4x8x4", "req_rate": 0.5}))

    assert [(point.name, point.load.requests, point.load.rate) for point in plan.benchmark.points] == [
        ("c4", 40, 0.5),
        ("c8", 80, 0.5),
        ("c4-2", 40, 0.5),
    ]


def test_serve_only_has_no_points_whatever_the_environment_asks():
    benchmark = plan_recipe(make_recipe(), env={"RUN_EVAL": "true"}, serve_only=True).benchmark

    assert (benchmark.type, benchmark.points) == ("manual", ())


def test_apply_allows_the_failures_that_its_callers_do_by_default():
    assert plan_recipe(make_recipe(), srtctl=True).policy.max_failed_share == 0.05
    assert plan_recipe(make_recipe(policy={"max_failed_share": 0}), srtctl=True).policy.max_failed_share == 0


SPECULATIVE = {"method": "mtp", "rejection_sample_method": "synthetic", "synthetic_acceptance_length": 2.5}
SYNTHETIC_RECIPE = make_recipe(
    engine="vllm",
    roles={"agg": {"nodes": 1, "workers": 1, "args": {"speculative-config": json.dumps(SPECULATIVE)}}},
    environment={"SGLANG_SIMULATE_ACC_LEN": "3"},
)


def test_a_throughput_run_keeps_and_records_synthetic_acceptance():
    plan = plan_recipe(SYNTHETIC_RECIPE)

    assert json.loads(parse_argv(index_steps(plan)["agg-0"].argv)["speculative-config"][0]) == SPECULATIVE
    assert plan.labels["synthetic_acceptance"].items() >= {"SGLANG_SIMULATE_ACC_LEN": "3"}.items()


@pytest.mark.parametrize(("changes", "env"), [({"benchmark": {"type": "gsm8k"}}, {}), ({}, {"EVAL_ONLY": "true"})])
def test_an_evaluation_never_has_synthetic_acceptance(changes, env):
    plan = plan_recipe(SYNTHETIC_RECIPE | changes, env=env | {"TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS": "2"})

    worker = index_steps(plan)["agg-0"]
    assert json.loads(parse_argv(worker.argv)["speculative-config"][0]) == {"method": "mtp"}
    assert "SGLANG_SIMULATE_ACC_LEN" not in worker.env
    assert worker.preamble == ("unset TLLM_SPEC_DECODE_FORCE_NUM_ACCEPTED_TOKENS",)
    assert "synthetic_acceptance" not in plan.labels
    assert any("real speculative acceptance" in warning for warning in plan.warnings)


def test_an_evaluation_after_synthetic_throughput_gets_a_deployment_of_its_own():
    plan = plan_recipe(SYNTHETIC_RECIPE, env={"RUN_EVAL": "true"})

    real = {step.name: step for step in plan.benchmark.real_steps}
    assert real.keys() == {step.name for step in plan.steps if step.role != "exporter"}
    assert json.loads(parse_argv(real["agg-0"].argv)["speculative-config"][0]) == {"method": "mtp"}
    assert "SGLANG_SIMULATE_ACC_LEN" in index_steps(plan)["agg-0"].env.keys() - real["agg-0"].env.keys()


def test_a_rehearsal_on_a_real_cluster_keeps_the_site_and_needs_no_weights():
    document = make_recipe(
        engine={"type": "vllm", "allow_prefill_decode_colocation": True},
        roles={name: role | {"gpus": 4, "env": {"A": "1"}} for name, role in DISAGGREGATED_ROLES.items()},
        slurm={"partition": "gb300"},
        setup_script="fix.sh",
        policy={"repeats": 5},
    )
    real, rehearsed = plan_recipe(document), plan_recipe(document, env={"RUN_EVAL": "true"}, rehearse=True)

    assert (rehearsed.sbatch, rehearsed.images, rehearsed.nodes) == (real.sbatch, real.images, 1)
    assert [(step.name, step.nodes, step.gpus) for step in rehearsed.steps] == [
        (step.name, step.nodes, step.gpus) for step in real.steps if step.role != "exporter"
    ]
    worker = index_steps(rehearsed)["decode-0"]
    assert "dynamo.mocker" in worker.argv and worker.env["A"] == "1" and worker.container.setup_script
    assert rehearsed.rehearsal and not rehearsed.model.weights
    assert (len(rehearsed.benchmark.points), rehearsed.policy.repeats) == (1, 1)
