"""The shipped rules, and a site's own."""

import re

import pytest

from orchestrator.diagnosis.explain import find_root_cause
from orchestrator.diagnosis.log_scanner import LogScanner
from orchestrator.diagnosis.markers import SETUP_FINISHED
from orchestrator.diagnosis.rules import LogRuleError, load_rules
from orchestrator.model.cause_codes import CauseCode
from tests.support.shared import get_shared_path

# The lines as they are really printed, where the catalogue of failures quotes only a fragment.
KNOWN_LINES = [
    ("CONFIG_FILE is not set", "variable-missing", "no"),
    ("Error: KV_OFFLOAD_BACKEND is required when KV_OFFLOADING=dram", "variable-missing", "no"),
    ("__main__.py: error: unrecognized arguments: --x", "bad-argument", "no"),
    ("ValueError: data_parallel_rank (9) must be in range [0,2)", "dp-rank", "no"),
    ("ValueError: 64 is not divisible by weight quantization block_n = 128", "quantisation-blocks", "no"),
    ("ValueError: not enough values to unpack (expected 6, got 5)", "deepep-nvfp4", "no"),
    ("Pre-permute function for flashinfer to triton is not registered", "draft-all-to-all", "no"),
    ("ERROR syntax error: unexpected float, expected identifier or integer", "chat-template", "no"),
    ("RuntimeError: Page size mismatch: 64 and 1", "kv-layout", "no"),
    ("Model alias 'm' resolved to '/m', but that path is unavailable", "path-unavailable", "no"),
    ("sbatch: error: Invalid generic resource (gres) specification", "directive-refused", "no"),
    ("sbatch: error: Invalid --segment specification", "directive-refused", "no"),
    ("[ERROR] File already exists: /images/a.sqsh", "import-race", "same-nodes"),
    ("[ERROR] Invalid image format: /images/a.sqsh", "bad-squash", "same-nodes"),
    ("[ERROR] Could not process JSON input", "image-reference", "no"),
    ("[ERROR] URL https://r/v2 returned error code: 401 Unauthorized", "image-reference", "no"),
    ("ModuleNotFoundError: No module named 'dynamo'", "dynamo-missing", "no"),
    ("error: externally-managed-environment", "dynamo-missing", "no"),
    ("dpkg: error: requested operation requires superuser privilege", "dynamo-missing", "no"),
    ("RuntimeError: no kernel image is available for execution on the device", "wrong-gpu-kernels", "no"),
    ("E0304 10:00:00.1 1 pool.cpp:2] transport retry counter exceeded", "rdma-retries", "other-nodes"),
    ("enroot-nsenter: failed to create user namespace: Permission denied", "user-namespaces", "other-nodes"),
    ("OSError: [Errno 28] No space left on device", "disk-full", "other-nodes"),
    ("ValueError: Free memory is less than desired GPU memory utilization", "gpu-held", "other-nodes"),
    ("RuntimeError: NCCL error: unhandled cuda error", "nccl-cuda-error", "other-nodes"),
    ("RuntimeError: CUDA error: uncorrectable NVLink error detected", "nvlink-error", "other-nodes"),
    ("*** JOB 1 ON n1 CANCELLED AT 2026-03-04T10:00:00 DUE TO NODE FAILURE ***", "node-failure", "other-nodes"),
    ("*** JOB 1 ON n1 CANCELLED AT 2026-03-04T10:00:00 DUE TO PREEMPTION ***", "preempted", "other-nodes"),
    ("*** JOB 1 ON n1 CANCELLED AT 2026-03-04T10:00:00 DUE TO TIME LIMIT ***", "time-limit", "no"),
    ("sbatch: error: Socket timed out on send/recv operation", "controller-busy", "same-nodes"),
    ("slurmstepd: error: Detected 1 oom_kill event in StepId=1.0", "host-oom", "no"),
    ("[ERROR] Could not acquire rootfs lock", "rootfs-lock", "same-nodes"),
    ("OSError: [Errno 116] Stale file handle", "stale-handle", "same-nodes"),
    ("OSError: [Errno 98] Address already in use", "port-taken", "same-nodes"),
    ("Exception: NATS server URL is invalid: invalid port number", "nats-url", "same-nodes"),
    ("ERROR Unable to refresh lease - deadline exceeded", "etcd-lease", "same-nodes"),
    ("[7] 2026/03/04 10:00:00.1 [ERR] cid:9 - maximum payload exceeded: 2 vs 1", "nats-payload", "no"),
    ("2026-03-04T10:00:00Z  WARN a::b: Too many open files (os error 24)", "open-files", "no"),
    ("torch.OutOfMemoryError: CUDA out of memory.", "gpu-oom", "no"),
    ("RuntimeError: CUDA error: out of memory", "gpu-oom", "no"),
    ("ValueError: 9 GiB KV cache is needed, which is larger than the available", "kv-cache-too-small", "no"),
    ("RuntimeError: 'x.size(0) <= num_max_dispatch_tokens_per_rank'", "deepep-buffer", "no"),
    ("RuntimeError: DeepEP error: timeout (dispatch CPU)", "deepep-timeout", "same-nodes"),
    ("E0304 10:00:00.1 1 agent.cpp:4] registerMem: registration failed", "memory-registration", "no"),
    ("nixl.nixlBackendError: NIXL_ERR_BACKEND", "nixl-backend", "no"),
    ("ERROR request failed: ECONNRESET", "keep-alive", "same-nodes"),
    ("Error: EACCES: permission denied, rmdir '/work/out'", "foreign-files", "no"),
    ("slurmstepd: error: Kill task failed", "unkillable", "other-nodes"),
    ("Total generated tokens:                  0", "no-tokens", "no"),
]


def diagnose_text(directory, text, **options):
    (directory / "n1_decode_w0.out").write_text(text + "\n")
    return find_root_cause(directory, **options)


def read_section(title):
    text = get_shared_path("failures.md").read_text()
    return text[text.index(f"## {title}") :].split("\n## ")[0].splitlines()


@pytest.mark.parametrize(("line", "rule", "retry"), KNOWN_LINES)
def test_a_known_line_matches_its_rule(tmp_path, line, rule, retry):
    cause = diagnose_text(tmp_path, line)
    assert (cause.rule, cause.retry, cause.line, cause.text) == (rule, retry, 1, line)


def test_every_fragment_of_the_known_failures_is_tested():
    rows = [row.split("|") for row in get_shared_path("failures.md").read_text().splitlines() if row.startswith("|F")]
    fragments = [fragment for row in rows for fragment in re.findall(r"`([^`]+)`", row[2])]
    tested = " ".join(" ".join(line.split()) for line, _, _ in KNOWN_LINES)
    assert len(fragments) > 40
    assert [fragment for fragment in fragments if fragment not in tested] == []


def test_harmless_lines_are_neither_fatal_nor_a_cause(tmp_path):
    fragments = re.findall(r"`([^`]+)`", "\n".join(read_section("Alarming but harmless")))
    assert len(fragments) >= 10
    for prefix in ("", "[2026-03-04 10:00:00 TP0] ", "ERROR 03-04 10:00:00 [a.py:1] "):
        text = "\n".join(prefix + fragment for fragment in fragments)
        assert LogScanner().scan_chunk(text.encode() + b"\n") is None
        assert diagnose_text(tmp_path, text).code == CauseCode.NO_FAILURE


def test_a_symptom_never_outranks_a_later_unknown_error(tmp_path):
    rows = [row.split("|")[1] for row in read_section("Symptoms, never") if row.startswith("|`")]
    fragments = re.findall(r"`([^`]+)`", " ".join(rows))
    assert len(fragments) >= 18
    (tmp_path / "n2_prefill_w0.out").write_text("[2026-03-04 10:00:01] RuntimeError: the gizmo is upside down\n")
    for fragment in fragments:
        line = f"[2026-03-04 10:00:00] ERROR {fragment}"
        assert diagnose_text(tmp_path, line).role == "prefill", fragment


def test_a_lone_symptom_is_reported_as_cause_not_found(tmp_path):
    cause = diagnose_text(tmp_path, "RuntimeError: Engine core initialization failed. See root cause above.")
    assert cause.cause.startswith("Cause not found")
    assert (cause.line, cause.family, cause.retry) == (1, "unknown", "no")


def test_an_error_of_no_family_is_quoted_as_unknown(tmp_path):
    cause = diagnose_text(tmp_path, "RuntimeError: the gizmo is upside down")
    assert cause.cause == "Unknown error: RuntimeError: the gizmo is upside down"
    assert (cause.rule, cause.family, cause.retry) == (None, "unknown", "no")


@pytest.mark.parametrize(
    ("before", "rule"), [("Load weight begin.", "gpu-oom-loading"), ("Capture cuda graph begin.", "gpu-oom-capture")]
)
def test_running_out_of_memory_names_the_phase(tmp_path, before, rule):
    assert diagnose_text(tmp_path, f"{before}\ntorch.OutOfMemoryError: CUDA out of memory.").rule == rule


def write_site_rules(tmp_path, text):
    (tmp_path / "site" / "diagnosis").mkdir(parents=True)
    (tmp_path / "site" / "diagnosis" / "ours.yaml").write_text(text)
    return [tmp_path / "site"]


def test_a_site_adds_and_replaces_rules(tmp_path):
    rule_dirs = write_site_rules(
        tmp_path,
        """
- {id: rack, match: "rack * is warm", cause: The cooling failed., retry: other-nodes, blames_node: true}
- {id: rack-fatal, kind: fatal, match: "^rack * is warm"}
- {id: disk-full, match: No space left, cause: Scratch is full.}
- {id: licence, kind: harmless, match: licence server}
""",
    )
    cause = diagnose_text(tmp_path, "ERROR the licence server is down\nRack 7 is warm", rule_dirs=rule_dirs)
    assert (cause.cause, cause.line, cause.suspect_nodes) == ("The cooling failed.", 2, ("n1",))
    assert diagnose_text(tmp_path, "No space left on device", rule_dirs=rule_dirs).retry == "no"
    assert LogScanner(rule_dirs=rule_dirs).scan_chunk(b"Rack 7 is warm\n").line == 1


@pytest.mark.parametrize(
    ("text", "expected_error"),
    [
        ("- {id: a, match: abc, cause: x}\n- {id: b, match: abc, cause: x, retry: maybe}", r":2: .*maybe"),
        ("- {id: a, match: abc, couse: x}", r":1: .*couse"),
        ("- {id: a, match: abc}", r":1: `cause` is missing"),
        ("- {id: a, match: '*', cause: x}", r":1: .*fixed characters"),
        ("id: a", r":1: is not a list"),
        ("- [", r": cannot be read.*line 2"),
    ],
)
def test_a_bad_rule_file_is_named_with_its_line(tmp_path, text, expected_error):
    with pytest.raises(LogRuleError, match=r"ours\.yaml" + expected_error):
        load_rules(write_site_rules(tmp_path, text))


def test_a_crash_that_the_setup_script_tolerated_is_not_the_cause(tmp_path):
    lines = ("torch.OutOfMemoryError: CUDA out of memory.", SETUP_FINISHED, "ValueError: no such layer 7")

    assert diagnose_text(tmp_path, "\n".join(lines)).text == lines[-1]
