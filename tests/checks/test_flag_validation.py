"""Command lines against the parsers of the real programs, dumped as an image's are."""

import subprocess

import pytest

from orchestrator.checks.runner import run_checks
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.host.local import LocalHost
from orchestrator.images.inspection import INSPECTION_SCRIPT, build_inspection_arguments
from orchestrator.model.prepared import PreparedArtifacts, PreparedImage
from orchestrator.planner.planning import build_plan
from orchestrator.planner.request import PlanRequest
from orchestrator.slurm.client import SlurmClient
from tests.support.lab import install_dynamo, install_engine
from tests.support.recipes import SCHEMA_2, check_recipe, load_variant

D = "roles.decode.args."
NO_TP = ["roles.prefill.args", D + "tp-size"]


def dump_inspection(python, directory):
    subprocess.run(
        [python, INSPECTION_SCRIPT, *build_inspection_arguments(str(directory / "dump.json"))],
        check=True,
        capture_output=True,
    )
    return directory / "dump.json"


@pytest.fixture(scope="module")
def dynamo_inspection(tmp_path_factory):
    return dump_inspection(install_dynamo() / "python3", tmp_path_factory.mktemp("dump"))


async def collect_findings(inspection, *edits):
    """Check a recipe whose image is imported and has `inspection`."""
    variant = load_variant(SCHEMA_2, *(e for e in edits if "=" in e), unsets=[e for e in edits if "=" not in e])
    cluster, host = ClusterConfig(), LocalHost()
    planned = build_plan(variant, cluster, PlanRequest(env={}, cwd="/"))
    image = PreparedImage(path="/i.sqsh", digest="d", inspection=str(inspection))
    prepared = PreparedArtifacts(images=dict.fromkeys(planned.images, image))
    result = await run_checks(variant, planned, cluster, host=host, slurm=SlurmClient(host), env={}, prepared=prepared)
    return [f"{f.severity} {f.rule}: {f.message}. {f.fix}" for f in result.findings]


MOCKER = ["engine=mocker", *NO_TP]


@pytest.mark.parametrize(
    ("edit", "expected"),
    [
        (D + "blok-size=16", ["error unknown-flag", "Did you mean `--block-size`?"]),
        (D + "block-size=big", ["error flag-value", "a whole number"]),
        (D + "block-size=true", ["error flag-value", "needs a value"]),
        (D + "block-size=[1, 2]", ["error flag-value", "takes 1 value"]),
        (D + "max-num=4", ["error unknown-flag", "ambiguous"]),
        (D + "enable-prefix-caching='true'", ["error flag-value", "takes no value"]),
        ("frontend.args.router-mode=round_robin", ["error flag-value", "Did you mean `round-robin`?"]),
        ("frontend.args.router_mode=kv", ["error unknown-flag", "Did you mean `--router-mode`?"]),
        ("identity.frameworks.dynamo=0.8.1", ["warning identity", "says dynamo 0.8.1"]),
    ],
)
async def test_the_mocker_and_the_frontend(dynamo_inspection, edit, expected):
    (finding,) = await collect_findings(dynamo_inspection, *MOCKER, edit)
    assert all(fragment in finding for fragment in expected), finding


async def test_good_flags_and_abbreviations_pass(dynamo_inspection):
    assert await collect_findings(dynamo_inspection, *MOCKER, D + "block-si=16", "frontend.args.router-mode=kv") == []


async def test_a_setup_script_may_bring_the_flag(dynamo_inspection):
    (finding,) = await collect_findings(dynamo_inspection, *MOCKER, D + "patched=1", "setup_script=patch.sh")
    assert finding.startswith("warning unknown-flag")


async def test_an_image_without_the_engine(dynamo_inspection):
    (finding,) = await collect_findings(dynamo_inspection)
    assert finding.startswith("error missing-package: dynamo.sglang cannot start: No module named 'sglang'")


def test_steps_outside_a_container_are_checked_against_the_cluster_python(tmp_path):
    cluster = {"runtime": "none", "containers": {"lab": "none"}, "path": [str(install_dynamo())]}
    found = check_recipe(tmp_path, "model.container=lab", *MOCKER, D + "blok-size=16", cluster=cluster)
    assert found.get_finding("unknown-flag")["fix"] == "Did you mean `--block-size`?"
    assert check_recipe(tmp_path, *MOCKER, cluster=cluster).rules == {("image-reference", "error")}


VLLM = ["engine=vllm", *NO_TP, D + "tensor-parallel-size=8", "roles.prefill.gpus=1"]
ENGINES = {
    "sglang": [
        ([D + "mem-fraction=0.8", D + "context-length=8k", D + "dyn-tool-call-parser=glm47"], None),
        ([D + "page-size=64", "roles.prefill.args.page-size=64", "frontend.type=sglang-router"], None),
        ([D + "mem-fraction-statik=0.8"], "Did you mean `--mem-fraction-static`?"),
        ([D + "attention-backend=flash-infer"], "Did you mean `flashinfer`?"),
        ([D + "stream-interval=often"], "a whole number"),
    ],
    "vllm": [
        ([*VLLM, D + "no-enable-prefix-caching=true", 'roles.decode.args."compilation-config.mode"=0'], None),
        ([*VLLM, D + "max-model-length=4096"], "Did you mean `--max-model-len`?"),
        # `vllm serve` takes it, and Dynamo's worker does not.
        ([*VLLM, D + "enable-auto-tool-choice=true"], "has no flag `--enable-auto-tool-choice`"),
        ([*VLLM, D + "moe-backend=Deep-GEMM"], None),
        ([*VLLM, D + "moe-backend=deep_gem"], "Did you mean `deep_gemm`?"),
        ([*VLLM, D + "scheduling-policy=lottery"], "has no choice"),
    ],
}


@pytest.mark.timeout(1200)
@pytest.mark.parametrize("engine", ["sglang", pytest.param("vllm", marks=pytest.mark.opt_in)])
async def test_the_real_engines(tmp_path, engine):
    inspection = dump_inspection(install_engine(engine) / "python3", tmp_path)
    for edits, expected in ENGINES[engine]:
        found = [text for text in await collect_findings(inspection, *edits) if "sglang_router" not in text]
        assert [expected in text for text in found] == [True] if expected else found == [], found
