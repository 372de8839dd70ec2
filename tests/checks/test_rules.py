"""Each rule that needs only the recipe: a recipe that it flags, and the smallest change that satisfies it."""

import re
from pathlib import Path

import pytest

from orchestrator.host.installation import get_environment_prefix
from orchestrator.supervisor.nodes import node_checks
from tests.support.recipes import SCHEMA_2, check_recipe, find_line_number

P, D = "roles.prefill.args.", "roles.decode.args."
VLLM = ["engine=vllm", P + "tp-size", D + "tp-size", P + "tensor-parallel-size=8", D + "tensor-parallel-size=8"]
TRTLLM = ["engine=trtllm", P + "tp-size", D + "tp-size", P + "tensor_parallel_size=8", D + "tensor_parallel_size=8"]
TRANSCEIVER = [P + "cache_transceiver_config.backend=UCX", D + "cache_transceiver_config.backend=UCX"]
CUSTOM = ["benchmark.type=custom", "benchmark.isl", "benchmark.osl", "benchmark.command=run-it"]
GSM8K = ["benchmark.type=gsm8k", "benchmark.isl", "benchmark.osl"]
DEEPEP = [D + "moe-a2a-backend=deepep", D + "max-running-requests=256", D + "cuda-graph-max-bs=256"]
DEP8 = [D + "dp-size=8", D + "enable-dp-attention=true"]
TOKENS = "roles.decode.env.SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK"
TTL = "frontend.args.router-session-affinity-ttl-secs"
HICACHE = [P + "enable-hierarchical-cache=true"]
NATS_32 = "services=[{name: nats, type: nats, options: {max_payload_mb: 32}}]"

# Rule, severity, the edits that break the recipe, and those that fix it.
CASES = [
    (
        "dp-ranks",
        "error",
        [*VLLM, D + "tensor-parallel-size=4", D + "data-parallel-size=2", "engine.dp_launch_mode=per_gpu"],
        ["engine.dp_launch_mode=per_node"],
    ),
    (
        "deepep-dispatch",
        "warning",
        [*CUSTOM, *DEP8, D + "moe-a2a-backend=flashinfer", D + "max-running-requests=16384"],
        [D + "max-running-requests=8192"],
    ),
    ("nats-payload", "warning", [*CUSTOM, "dynamo.request_plane=nats", P + "context-length=1M"], [NATS_32]),
    (
        "session-affinity",
        "warning",
        [*CUSTOM, "frontend.env.DYN_ROUTER_SESSION_AFFINITY_TTL_SECS=60"],
        ["frontend.env.DYN_ROUTER_SESSION_AFFINITY_TTL_SECS=7200"],
    ),
    (
        "host-memory",
        "warning",
        [
            *TRTLLM,
            *TRANSCEIVER,
            f"{P}kv_cache_config.host_cache_size={300 << 30}",
        ],
        [f"{P}kv_cache_config.host_cache_size={200 << 30}"],
    ),
    (
        "deepep-nvfp4-prefill",
        "error",
        [P + "moe-a2a-backend=deepep", P + "served-model-name=GLM-NVFP4"],
        [P + "moe-a2a-backend"],
    ),
    ("context-length", "error", [D + "context-length=1.5k"], [D + "context-length=2K"]),
    ("gpu-count", "warning", [D + "dp-size=4"], [D + "enable-dp-attention=true"]),
    ("parallel-sizes", "error", [D + "ep-size=3"], [D + "ep-size=4"]),
    ("idle-nodes", "warning", ["roles.decode.nodes=3", "roles.decode.gpus=8"], ["roles.decode.workers=3"]),
    ("kv-layout", "error", [P + "page-size=64", D + "page_size=128"], [D + "page_size=64"]),
    (
        "kv-layout",
        "error",
        [D + "disaggregation-transfer-backend=nixl"],
        [D + "disaggregation-transfer-backend=mooncake"],
    ),
    ("kv-layout", "warning", [*VLLM, P + "kv-cache-dtype=fp8"], [D + "kv-cache-dtype=fp8_e4m3"]),
    ("duplicate-flag", "warning", [D + "page-size=64", D + "page_size=1", P + "page-size=1"], [D + "page-size=1"]),
    (
        "prefill-chunk",
        "warning",
        [P + "dp-size=8", P + "enable-dp-attention=true", P + "chunked-prefill-size=4096"],
        [P + "chunked-prefill-size=65536"],
    ),
    (
        "deepep-dispatch",
        "warning",
        [*DEEPEP, *DEP8, D + "speculative-algorithm=EAGLE", D + "speculative-num-draft-tokens=5"],
        [f"{TOKENS}=256"],
    ),
    ("deepep-dispatch", "error", [*DEEPEP, f"{TOKENS}=2048"], [f"{TOKENS}=1024"]),
    ("context-length", "error", [D + "context-length=1800"], [D + "context-length=2048", P + "context-length=1100"]),
    ("context-length", "warning", [D + "context-length=2020"], ["benchmark.osl=996"]),
    ("host-memory", "warning", [*HICACHE, P + "hicache-size=250"], [P + "hicache-size=100"]),
    (
        "host-memory",
        "error",
        [*HICACHE, P + "hicache-size=100", "sbatch_directives.mem=512G"],
        ["sbatch_directives.mem=0"],
    ),
    (
        "host-memory",
        "warning",
        [*HICACHE, P + "hicache-size=300", "srun_options.mem=2000G"],
        ["srun_options.mem=4000G"],
    ),
    ("job-memory", "warning", ["srun_options.mem=4G"], ["srun_options.mem=0"]),
    ("nats-payload", "error", ["dynamo.request_plane=nats", "benchmark.isl=200000"], [NATS_32]),
    (
        "session-affinity",
        "warning",
        [*CUSTOM, f"{TTL}=3600", "slurm.time_limit=8:00:00"],
        ["benchmark.env.DURATION=1800"],
    ),
    (
        "session-affinity",
        "warning",
        [f"{TTL}=14400", "roles.decode.nodes=2", "roles.decode.workers=2"],
        ["frontend.nginx_session_affinity=true"],
    ),
    ("topology-label", "warning", [*CUSTOM, "benchmark.env.IS_MULTINODE=false"], ["benchmark.env.IS_MULTINODE=true"]),
    ("kv-transceiver", "warning", TRTLLM, TRANSCEIVER),
    ("synthetic-acceptance", "note", ["environment.SGLANG_SIMULATE_ACC_LEN=2.5"], ["environment"]),
    ("required-env", "error", ["policy.required_env=[LANES]"], ["environment.LANES=4"]),
    ("required-env", "error", [*CUSTOM, "benchmark.command=run ${LANES:?}"], ["benchmark.env.LANES=4"]),
    ("image-reference", "error", ["model.container=Org/Engine:1"], ["model.container=org/engine:1"]),
    ("image-reference", "warning", ["model.container=dynamo-sglang"], ["model.container=sglang-0.5.11"]),
    ("identity", "warning", ["identity.container.image=engine:2"], ["identity.container.image=docker.io/engine:1"]),
    (
        "identity",
        "warning",
        ["dynamo.install=true", "dynamo.source.pypi=1.2.1", "identity.frameworks.dynamo=1.4.0"],
        ["dynamo.source.pypi=1.4.0"],
    ),
    (
        "deepep-nvfp4-prefill",
        "error",
        [P + "moe-a2a-backend=deepep", P + "quantization=modelopt_fp4"],
        [P + "quantization=fp8"],
    ),
    (
        "draft-moe-backend",
        "error",
        [D + "moe-a2a-backend=flashinfer", D + "quantization=modelopt_fp4", D + "speculative-algorithm=EAGLE"],
        [D + "speculative-moe-a2a-backend=none", D + "speculative-moe-runner-backend=triton"],
    ),
    (
        "dynamo-too-old",
        "error",
        [*CUSTOM, "model.path=/models/GLM-5.2", "dynamo.install=true", "dynamo.source.wheel=1.2.0.dev1"],
        ["dynamo.source.wheel=1.10.0"],
    ),
    (
        "mnnvl-env",
        "warning",
        ["resources.gpu_type=GB200", "roles.decode.nodes=2", D + "tp-size=16"],
        ["environment.NCCL_MNNVL_ENABLE=1", "environment.NCCL_CUMEM_ENABLE=1"],
    ),
    (
        "pipeline-prefill",
        "warning",
        [*VLLM, P + "tensor-parallel-size=4", P + "pipeline-parallel-size=2"],
        ["engine.connector=lmcache"],
    ),
    ("keep-alive", "warning", [*CUSTOM, "frontend.type=sglang-router"], ["environment.SGLANG_TIMEOUT_KEEP_ALIVE=900"]),
    (
        "offload-backend",
        "error",
        [*CUSTOM, "benchmark.env.KV_OFFLOADING=dram"],
        ["benchmark.env.KV_OFFLOAD_BACKEND=hicache"],
    ),
]


@pytest.mark.parametrize(("rule", "severity", "breaking_edits", "fixing_edits"), CASES, ids=[case[0] for case in CASES])
def test_a_rule_fires_and_its_fix_silences_it(tmp_path, rule, severity, breaking_edits, fixing_edits):
    result = check_recipe(tmp_path, *breaking_edits)
    assert (result.rules, result.exit_code) == ({(rule, severity)}, int(severity == "error"))
    assert result.get_finding(rule)["fix"]
    assert check_recipe(tmp_path, *breaking_edits, *fixing_edits).findings == []


def test_synthetic_acceptance_in_an_accuracy_recipe_is_refused(tmp_path):
    result = check_recipe(tmp_path, *GSM8K, "roles.decode.env.SGLANG_SIMULATE_ACC_LEN=2.5")
    assert ("synthetic-acceptance", "error") in result.rules


def test_a_finding_names_the_line_of_the_key_to_change(tmp_path):
    text = SCHEMA_2.replace("  decode:\n", "      page-size: 16\n  decode:\n").replace(
        "benchmark:", "      page_size: 64\nbenchmark:"
    )
    assert check_recipe(tmp_path, text=text).get_finding("kv-layout")["line"] == find_line_number(text, "page_size")


def test_a_waived_error_is_shown_and_does_not_fail(tmp_path):
    for waived in (
        check_recipe(tmp_path, D + "ep-size=3", "policy.waive=[parallel-sizes]"),
        check_recipe(tmp_path, D + "ep-size=3", arguments=["--waive", "parallel-sizes"]),
    ):
        assert (waived.exit_code, waived.get_finding("parallel-sizes")["waived"]) == (0, True)
    misspelt = check_recipe(tmp_path, D + "ep-size=3", "policy.waive=[parallel-size]")
    assert (misspelt.exit_code, misspelt.get_finding("no-effect")["fix"]) == (1, "Did you mean `parallel-sizes`?")


def test_the_supervisors_rules_can_be_waived(tmp_path):
    source = Path(node_checks.__file__).read_text()
    names = sorted({*re.findall(r'"(node-[a-z-]+)"', source), "model-output"})
    assert "node-gpus-idle" in names
    assert check_recipe(tmp_path, f"policy.waive=[{', '.join(names)}]").findings == []
    misspelt = check_recipe(tmp_path, "policy.waive=[node-gpu-idle]")
    assert misspelt.get_finding("no-effect")["fix"] == "Did you mean `node-gpus-idle`?"


def test_load_and_plan_errors_become_findings(tmp_path):
    misspelt = check_recipe(tmp_path, text=SCHEMA_2.replace("osl", "ols"))
    assert (misspelt.exit_code, misspelt.get_finding("unknown-key")["line"]) == (1, find_line_number(SCHEMA_2, "osl"))
    oversubscribed = check_recipe(tmp_path, "roles.decode.workers=2", "roles.decode.gpus=8", "policy.waive=[plan]")
    assert (oversubscribed.exit_code, oversubscribed.rules) == (1, {("plan", "error")})


def test_skipped_rules_are_listed(tmp_path):
    result = check_recipe(tmp_path)
    assert (result.exit_code, result.findings) == (0, [])
    for reason in ("Slurm gives no answer", "engine:1 is not imported yet", "/models/m cannot be read"):
        assert reason in result.unchecked


def test_the_submitters_environment_counts(tmp_path):
    assert check_recipe(tmp_path, "policy.required_env=[LANES]", env={"LANES": "4"}).findings == []


def test_missing_paths_are_reported(tmp_path):
    (tmp_path / "configs/patches").mkdir(parents=True)
    (tmp_path / "configs/patches/fix.sh").touch()
    cluster = {"configs_dir": str(tmp_path / "configs"), "model_paths": {"llama": str(tmp_path / "configs/patches")}}

    def collect_errors(*sets):
        return {rule for rule, severity in check_recipe(tmp_path, *sets, cluster=cluster).rules if severity == "error"}

    assert collect_errors("setup_script=fix.sh", f"extra_mount=[{tmp_path}:/data]", "model.path=/raid/local/m") == set()
    assert collect_errors("setup_script=fox.sh") == {"script"}
    assert collect_errors(*CUSTOM, "benchmark.command=bash /configs/run.sh") == {"script"}
    assert collect_errors(f"extra_mount=[{tmp_path}/gone:/data]") == {"mount"}
    assert collect_errors("extra_mount=[/var/lib/only-on-the-nodes:/data]") == set()
    assert collect_errors(f"model.path={tmp_path}/gone") == {"model-path"}
    assert collect_errors(f"model.container={tmp_path}/gone.sqsh") == {"image-file"}
    assert "`llama`" in check_recipe(tmp_path, "model.path=lama", cluster=cluster).get_finding("model-path")["fix"]
    assert check_recipe(tmp_path, f"model.path={tmp_path}/gone", cluster={"preflight": False}).findings == []


def test_an_older_slurmserve_on_the_nodes(tmp_path):
    def find_rules(prefix):
        return check_recipe(tmp_path, cluster={"python": f"/site/{prefix}0123456789ab/bin/python"}).rules

    assert find_rules("slurmserve-0.1.0-") == {("staged-version", "error")}
    assert find_rules(get_environment_prefix()) == set()


SITE_RULE = """\
slow-sampler:
  severity: error
  when:
    args.sampling-backend: [pytorch, null]
    role: decode
    tp: {at_least: 8}
    version.sglang: {below: 0.5.10}
  message: SGLang {version.sglang} samples slowly at TP{tp}
  fix: Use flashinfer.
"""


def test_a_site_adds_rules_as_data(tmp_path):
    (tmp_path / "rules/checks").mkdir(parents=True)
    file, cluster = tmp_path / "rules/checks/site.yaml", {"rule_dirs": ["rules"]}
    file.write_text(SITE_RULE)
    assert "slow-sampler: version.sglang is not known" in check_recipe(tmp_path, cluster=cluster).unchecked
    old = check_recipe(tmp_path, "identity.frameworks.sglang=0.5.9", cluster=cluster)
    assert [finding["message"] for finding in old.findings] == ["SGLang 0.5.9 samples slowly at TP8"]
    assert check_recipe(tmp_path, "identity.frameworks.sglang=0.5.10", cluster=cluster).findings == []

    file.write_text(SITE_RULE.replace("role:", "rolle:"))
    invalid = check_recipe(tmp_path, cluster=cluster)
    assert invalid.exit_code == 1
    assert "site.yaml:5: `rolle` is not a known fact" in invalid.unchecked


def test_synthetic_acceptance_under_a_command_that_evaluates_is_refused(tmp_path):
    synthetic_edits = [*CUSTOM, "roles.decode.env.SGLANG_SIMULATE_ACC_LEN=2.5"]
    assert check_recipe(tmp_path, *synthetic_edits).rules == {("synthetic-acceptance", "note")}
    assert check_recipe(tmp_path, *synthetic_edits, "benchmark.env.EVAL_ONLY=true").rules == {
        ("synthetic-acceptance", "error")
    }


def test_a_rank_for_each_gpu_needs_as_many_replicas(tmp_path):
    edits = [*VLLM, "engine.dp_launch_mode=per_gpu", D + "tensor-parallel-size=1"]
    assert ("dp-ranks", "error") in check_recipe(tmp_path, *edits, D + "data-parallel-size=4").rules
    assert check_recipe(tmp_path, *edits, D + "data-parallel-size=8").findings == []


def test_the_cluster_may_supply_the_nvlink_variables(tmp_path):
    cluster = {"env": {"NCCL_MNNVL_ENABLE": "1", "NCCL_CUMEM_ENABLE": "1"}}
    edits = ["resources.gpu_type=gb300", "roles.decode.nodes=2", D + "tp-size=16"]
    assert check_recipe(tmp_path, *edits, cluster=cluster).findings == []


def test_a_gres_type_names_its_gpu(tmp_path):
    edits = ["resources.gpu_type=nvidia_gb300", "roles.decode.nodes=2", D + "tp-size=16"]
    assert check_recipe(tmp_path, *edits).rules == {("mnnvl-env", "warning")}


def test_a_misspelt_image_alias(tmp_path):
    result = check_recipe(tmp_path, "model.container=sglan", cluster={"containers": {"sglang": "engine:1"}})
    assert result.get_finding("image-reference")["fix"].startswith("Did you mean `sglang`?")


def test_eval_only_scores_a_throughput_recipe_without_its_synthetic_acceptance(tmp_path):
    result = check_recipe(tmp_path, "roles.decode.env.SGLANG_SIMULATE_ACC_LEN=2.5", env={"EVAL_ONLY": "true"})
    assert result.exit_code == 0
    assert "real speculative acceptance" in result.get_finding("plan")["message"]


def test_synthetic_acceptance_that_only_the_shell_sets_is_a_warning(tmp_path):
    assert check_recipe(tmp_path, env={"SGLANG_SIMULATE_ACC_LEN": "2.5"}).rules == {("synthetic-acceptance", "warning")}


def test_a_workflows_variables_are_required_only_inside_the_workflow(tmp_path):
    command = "benchmark.command=bash /infmax-workspace/run ${LANES:?}"
    edits = [*CUSTOM, command, "benchmark.env.KV_OFFLOADING=dram"]

    outside = check_recipe(tmp_path, *edits)
    inside = check_recipe(tmp_path, *edits, env={"RESULT_FILENAME": "point"})

    assert outside.findings == []
    assert "required-env: the workflow's variables" in outside.unchecked and "offload-backend" in outside.unchecked
    assert inside.rules == {("required-env", "error"), ("offload-backend", "error")}


def test_keep_alive_does_not_apply_to_a_client_that_reuses_no_connection(tmp_path):
    edits = [*CUSTOM, "frontend.type=sglang-router", "benchmark.command=python3 -m sglang.bench_serving"]
    assert check_recipe(tmp_path, *edits).findings == []
