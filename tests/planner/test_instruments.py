"""The exporters and the trace collector that a recipe implies or declares."""

import pytest

from orchestrator.engines.errors import PlanError
from orchestrator.slurm.containers.sharing import share_containers
from tests.support.planning import DISAGGREGATED_ROLES, index_steps, make_recipe, plan_recipe, preview_recipe

GPU_EXPORTER = {"container_image": "/images/dcgm.sqsh", "port": 9401}
CLUSTER = {"default_gpu_exporter": GPU_EXPORTER, "default_bash_preamble": "ulimit -l unlimited"}
CUSTOM = {"type": "custom", "command": "true"}


def list_exporters(plan):
    return {step.name.partition(".")[0] for step in plan.steps if step.role == "exporter"}


@pytest.mark.parametrize(
    ("keys", "cluster", "expected"),
    [
        ({}, CLUSTER, {"dcgm-exporter", "node-exporter", "process-exporter", "otel-collector"}),
        ({}, {"fake_gpus": True}, set()),
        ({"observability": {"tachometer": {"enabled": False}}}, CLUSTER, {"otel-collector"}),
        ({"observability": {"tachometer": {"default_exporters": False}}}, CLUSTER, {"otel-collector"}),
        (
            {"services": [{"name": n, "type": n, "enabled": False} for n in ("otel-collector", "node-exporter")]},
            {},
            {"process-exporter"},
        ),
        ({"services": [{"name": "nodes", "type": "node-exporter"}]}, {"fake_gpus": True}, {"service-nodes"}),
    ],
)
def test_exporters_are_implied_as_in_srt_slurm_and_none_is_critical(keys, cluster, expected):
    plan = plan_recipe(make_recipe(**keys), cluster)

    assert list_exporters(plan) == expected
    assert not any(step.critical for step in plan.steps if step.role == "exporter")
    assert ("DYN_LIFECYCLE_TRACE_ENABLED" in index_steps(plan)["agg-0"].env) == ("otel-collector" in expected)


def test_dynamo_sends_its_spans_to_the_collector_unless_the_recipe_says_otherwise():
    roles = DISAGGREGATED_ROLES | {"decode": {"nodes": 1, "workers": 1, "env": {"OTEL_EXPORT_ENABLED": "0"}}}
    steps = index_steps(preview_recipe(make_recipe(roles=roles)))

    argv = steps["otel-collector"].argv
    endpoint = f"http://10.0.0.1:{argv[argv.index('--port') + 1]}"
    assert steps["frontend-0"].env["OTEL_EXPORTER_OTLP_ENDPOINT"] == endpoint
    assert steps["prefill-0"].env["OTEL_SERVICE_NAME"] == "dynamo-prefill"
    assert steps["decode-0"].env["OTEL_EXPORT_ENABLED"] == "0"


def test_direct_dynamo_traces_its_frontend_alone():
    steps = index_steps(plan_recipe(make_recipe(frontend={"type": "dynamo-direct"})))

    assert [name for name, step in steps.items() if "OTEL_EXPORT_ENABLED" in step.env] == ["frontend-0"]


def test_a_gpu_exporter_needs_only_sh_and_sees_the_whole_node():
    srun_options = {"gpus-per-node": "1", "container-remap-root": ""}
    plan = plan_recipe(make_recipe(telemetry={"enabled": True}, srun_options=srun_options), CLUSTER)

    step = index_steps(share_containers(plan))["dcgm-exporter.0"]
    assert (step.preamble, step.after, step.container.shared_as) == ((), (), "")
    assert "container-remap-root" in step.srun_options and "gpus-per-node" not in step.srun_options


def test_the_client_scrapes_each_cpu_power_exporter():
    telemetry = {"enabled": True, "cpu_power_exporter": {"source": "rapl"}}
    plan = preview_recipe(make_recipe(roles=DISAGGREGATED_ROLES, telemetry=telemetry, benchmark=CUSTOM))

    urls = plan.benchmark.points[0].step.env["AIPERF_SERVER_METRICS_URLS"].split(",")
    assert urls[-2:] == [index_steps(plan)[f"cpu-power.{node}"].metrics_url for node in range(2)]


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"dcgm_exporter": {"kind": "custom", "command": "run {port}"}}, "no default labels or metrics"),
        ({"dcgm_exporter": {"command": "run"}}, "port is unknown"),
        ({"cpu_power": {"required": True}}, "required, but it is not sampled"),
        ({"cpu_power": {"enabled": True, "storage_subdir": "power"}}, "holds other samples"),
        ({"cpu_power": {"enabled": True, "storage_subdir": "../x"}}, "not a subdirectory"),
    ],
)
def test_telemetry_that_cannot_work_is_refused(keys, message):
    with pytest.raises(PlanError, match=message):
        plan_recipe(make_recipe(telemetry={"enabled": True, **keys}))
