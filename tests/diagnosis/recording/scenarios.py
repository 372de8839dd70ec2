"""The scenarios. Each injects one fault or none, so its root cause is known without reading a diagnosis."""

import os
import signal
import tempfile
from typing import NamedTuple

from tests.diagnosis.recording.runner import open_stream, send_completion, wait_for_completion

WORKER, SECOND_NODE = "n1_agg_w0.out", "n2_agg_w0.out"
PREFILL, DECODE, FRONTEND = "n1_prefill_w0.out", "n2_decode_w0.out", "n1_frontend_0.out"
SGLANG_FLAGS = (
    "--model-path /tmp/model --served-model-name tiny --device cpu --dtype float32 --attention-backend torch_native "
    "--sampling-backend pytorch --disable-overlap-schedule --max-total-tokens 4096 --max-running-requests 8"
)
VLLM_FLAGS = "--served-model-name tiny --dtype float32 --max-model-len 1024 --enforce-eager"
MOCKER = "python -m dynamo.mocker --model-path /tmp/model --model-name tiny"


class Scenario(NamedTuple):
    engine: str
    run: object
    log_name: str | None
    """The log that reports the injected fault, or None if there is no fault."""
    pattern: str
    """A regular expression for the lines of that log which report it."""


SCENARIOS = {}


def register_scenario(name, pattern="", log_name=WORKER):
    def register(function):
        engine = "vllm" if name.startswith("vllm") else "sglang"
        SCENARIOS[name] = Scenario(engine, function, log_name if pattern else None, pattern)

    return register


def start_server(runner, flags="", log_name=WORKER, **options):
    if runner.engine == "vllm":
        command = f"vllm.entrypoints.cli.main serve /tmp/model {VLLM_FLAGS}"
    else:
        command = f"sglang.launch_server {SGLANG_FLAGS} --port 8000"
    return runner.start_module(log_name, f"{command} {flags}", **options)


def register_failed_start(name, pattern, flags="", prepare=lambda runner: None, **options):
    @register_scenario(name, pattern)
    def run(runner):
        prepare(runner)
        server = start_server(runner, flags, **options)
        server.wait_for_text(pattern)
        server.wait_for_exit_or_hang()


def register_signalled_process(name, pattern, title, signal_number, flags="", **options):
    @register_scenario(name, pattern)
    def run(runner):
        server = start_server(runner, flags, **options)
        wait_for_completion(server)
        with open_stream():
            server.send_signal(signal_number, title)
            server.wait_for_text(pattern)
            server.wait_for_exit_or_hang()


def register_healthy_run(name, signal_number, flags=""):
    @register_scenario(name)
    def run(runner):
        server = start_server(runner, flags)
        wait_for_completion(server)
        send_completion(prompt="word " * 9000)
        send_completion(max_tokens=900, timeout_s=0.3)
        send_completion(prompt="Traceback (most recent call last):\nRuntimeError: CUDA error: out of memory")
        send_completion(temperature=-1)
        server.stop(signal_number)


for engine in ("sglang", "vllm"):
    register_failed_start(f"{engine}-unknown-flag", "unrecognized arguments", "--no-such-flag 1")
    register_failed_start(f"{engine}-invalid-dtype", "invalid choice", "--dtype float7")
    register_failed_start(f"{engine}-taken-port", "(?i)address already in use", prepare=lambda r: r.occupy_port(8000))
    for fault, pattern, prepare in (
        ("truncated-weights", "SafetensorError", lambda r: os.truncate(r.model / "model.safetensors", 99_999)),
        ("missing-weights", "Cannot find any model weights", lambda r: os.remove(r.model / "model.safetensors")),
        ("wrong-shapes", r"(Runtime|Assertion|Value)Error: .*(size|shape)", lambda r: r.edit_config(hidden_size=256)),
        ("damaged-config", "JSONDecodeError|not a valid JSON", lambda r: os.truncate(r.model / "config.json", 99)),
        ("unknown-model-type", r"KeyError: 'llama9|model type `llama9", lambda r: r.edit_config(model_type="llama9")),
    ):
        register_failed_start(f"{engine}-{fault}", pattern, prepare=prepare)
    register_healthy_run(f"{engine}-healthy-sigterm", signal.SIGTERM)
    register_healthy_run(f"{engine}-healthy-tp2-sigint", signal.SIGINT, "--tensor-parallel-size 2")

register_failed_start("sglang-missing-model", r"Error: .*/tmp/absent", "--model-path /tmp/absent")
register_failed_start("sglang-context-too-long", "ValueError: .*context_length", "--context-length 999999")
register_failed_start("sglang-small-pool", "exceeds the maximum allowed length", "--max-total-tokens 2")
register_failed_start("sglang-small-memory-share", r"(Value|Runtime)Error", "--mem-fraction-static 0.00001")
register_failed_start("sglang-missing-kernels", "Error: .*flashinfer", "--attention-backend flashinfer")
register_failed_start("sglang-missing-template", r"^\w+Error: .*absent", "--chat-template /tmp/absent.jinja")
register_failed_start("sglang-few-descriptors", "Too many open files", limits={"RLIMIT_NOFILE": 24})
register_failed_start(
    "sglang-absent-peer",
    r"^\S+Error: .*(?i:timed out)",
    "--tp-size 2 --nnodes 2 --dist-init-addr 127.0.0.1:5000 --dist-timeout 8",
)
register_failed_start(
    "sglang-full-disk",
    "Bus error",
    "--enable-metrics",
    lambda runner: runner.fill_disk("/tmp/metrics"),
    PROMETHEUS_MULTIPROC_DIR="/tmp/metrics",
)
register_signalled_process("sglang-killed-detokenizer", "exit code -9", "detokenizer", signal.SIGKILL)
register_signalled_process("sglang-segfault", "Segmentation fault", "scheduler", signal.SIGSEGV)
register_signalled_process("sglang-killed-rank", "exit code -9", "scheduler_TP1", signal.SIGKILL, "--tp-size 2")
register_signalled_process(
    "sglang-stopped-rank", "(?i)watchdog timeout", "scheduler_TP1", signal.SIGSTOP, "--tp-size 2 --watchdog-timeout 12"
)

register_failed_start("vllm-context-too-long", "greater than the derived max_model_len", "--max-model-len 999999")
register_failed_start(
    "vllm-small-pool", "KV cache is needed", "--max-model-len 900000", VLLM_ALLOW_LONG_MAX_MODEL_LEN="1"
)
register_failed_start("vllm-indivisible-heads", "must be divisible", "--tensor-parallel-size 3")
register_failed_start("vllm-unknown-quantization", "(?i)unknown quantization", "--quantization int3")
register_failed_start(
    "vllm-missing-connector",
    "RuntimeError: NIXL is not available",
    '--kv-transfer-config {"kv_connector":"NixlConnector","kv_role":"kv_both"}',
)
register_failed_start(
    "vllm-full-shared-memory", "/dev/shm|Bus error", "--tensor-parallel-size 2", lambda r: r.fill_disk("/dev/shm")
)
register_signalled_process("vllm-killed-engine", "died unexpectedly|exited unexpectedly", "EngineCore", signal.SIGKILL)
register_signalled_process("vllm-killed-rank", "died unexpectedly", "TP1", signal.SIGKILL, "--tensor-parallel-size 2")


@register_scenario("sglang-killed-rank-on-second-node", "terminated with -9", SECOND_NODE)
def kill_rank_on_second_node(runner):
    flags = "--tp-size 2 --nnodes 2 --dist-init-addr 127.0.0.1:5000"
    first, second = start_server(runner, flags), start_server(runner, f"{flags} --node-rank 1 --port 8001", SECOND_NODE)
    wait_for_completion(first, second)
    second.send_signal(signal.SIGKILL, "scheduler")
    send_completion()
    first.wait_for_exit_or_hang()


def start_disaggregated(runner, prefill_flags="", decode_flags=""):
    """Start SGLang's prefill and decode, with Mooncake between them, behind the SGLang router."""
    timeouts = {f"SGLANG_DISAGGREGATION_{name}_TIMEOUT": "10" for name in ("BOOTSTRAP", "WAITING")}
    prefill = start_server(runner, f"--disaggregation-mode prefill --port 8001 {prefill_flags}", PREFILL, **timeouts)
    flags = "--disaggregation-mode decode --port 8002 --disaggregation-decode-retraction-backup cpu_tensor"
    decode = start_server(runner, f"{flags} {decode_flags}", DECODE, **timeouts)
    for worker in (prefill, decode):
        worker.wait_for_text("ready to roll")
    command = "sglang-router launch --pd-disaggregation --port 8000 --prefill http://127.0.0.1:8001 8998"
    router = runner.start_program(FRONTEND, f"{command} --decode http://127.0.0.1:8002")
    return prefill, decode, router


def register_mismatch(name, pattern, decode_flags):
    @register_scenario(name, pattern, DECODE)
    def run(runner):
        _, decode, router = start_disaggregated(runner, decode_flags=decode_flags)
        router.wait_for_text("Activated")
        while not (send_completion() or decode.has_logged("mismatch") or decode.has_exited):
            continue
        decode.wait_for_exit_or_hang()


# Pages need a Triton kernel, which a CPU lacks.
register_mismatch("mooncake-unsupported-page-size", "0 active drivers", "--page-size 16")
register_mismatch("mooncake-cache-type-mismatch", "dtype mismatch", "--kv-cache-dtype bfloat16")


@register_scenario("mooncake-healthy")
def serve_disaggregated(runner):
    processes = start_disaggregated(runner)
    wait_for_completion(*processes)
    send_completion(max_tokens=900, timeout_s=0.3)
    send_completion()
    for process in reversed(processes):
        process.stop()


@register_scenario("mooncake-crashed-prefill", "Fatal Python error: Aborted", PREFILL)
def abort_prefill(runner):
    prefill, *others = start_disaggregated(runner)
    wait_for_completion(prefill, *others)
    prefill.send_signal(signal.SIGABRT, "scheduler")
    send_completion()
    prefill.wait_for_exit()
    send_completion()


@register_scenario("mooncake-killed-decode", "exit code -9", DECODE)
def kill_decode(runner):
    prefill, decode, router = start_disaggregated(runner)
    wait_for_completion(prefill, decode, router)
    decode.send_signal(signal.SIGKILL, "scheduler")
    send_completion()
    decode.wait_for_exit_or_hang()
    send_completion()


@register_scenario("mooncake-master-taken-port", "(?i)address already in use|bind port 50051", "mooncake_master.out")
def take_master_port(runner):
    runner.occupy_port(50051)
    runner.start_program("mooncake_master.out", "mooncake_master").wait_for_exit()


def start_etcd(runner, flags=""):
    data_directory = runner.enter_context(tempfile.TemporaryDirectory())
    etcd = runner.start_program("etcd.out", f"etcd --data-dir {data_directory} {flags}")
    etcd.wait_for_text("serve client requests")
    return etcd


def start_frontend(runner, **variables):
    return runner.start_program(FRONTEND, "python -m dynamo.frontend --http-port 8000", **variables)


@register_scenario("dynamo-healthy")
def serve_under_dynamo(runner):
    etcd, frontend = start_etcd(runner), start_frontend(runner)
    worker = runner.start_module(WORKER, f"dynamo.sglang {SGLANG_FLAGS}")
    wait_for_completion(frontend, worker)
    send_completion(prompt="word " * 9000)
    send_completion(max_tokens=900, timeout_s=0.3)
    send_completion()
    for process in (worker, frontend, etcd):
        process.stop()


@register_scenario("dynamo-killed-scheduler", "exit code -9")
def kill_scheduler_under_dynamo(runner):
    start_etcd(runner)
    frontend, worker = start_frontend(runner), runner.start_module(WORKER, f"dynamo.sglang {SGLANG_FLAGS}")
    wait_for_completion(frontend, worker)
    worker.send_signal(signal.SIGKILL, "scheduler")
    send_completion()
    worker.wait_for_exit()
    send_completion()


@register_scenario("dynamo-killed-etcd", "(?i)lease|etcd")
def kill_etcd(runner):
    etcd, worker = start_etcd(runner), runner.start_program(WORKER, MOCKER)
    worker.wait_for_text("Metrics background tasks started")
    etcd.stop(signal.SIGKILL)
    worker.wait_for_exit()


@register_scenario("dynamo-etcd-taken-port", "address already in use", "etcd.out")
def take_etcd_port(runner):
    runner.occupy_port(2380)
    start_etcd(runner)
    runner.start_program(WORKER, MOCKER).wait_for_exit_or_hang(10)


@register_scenario("dynamo-etcd-full-disk", "no space left on device", "etcd.out")
def fill_etcd_disk(runner):
    runner.fill_disk("/tmp/etcd")
    start_etcd(runner, "--data-dir /tmp/etcd/data")
    runner.start_program(WORKER, MOCKER).wait_for_exit_or_hang(10)


@register_scenario("dynamo-frontend-taken-port", "(?i)already in use", FRONTEND)
def take_frontend_port(runner):
    runner.occupy_port(8000)
    start_etcd(runner)
    runner.start_program(WORKER, MOCKER).wait_for_text("Metrics background tasks started")
    start_frontend(runner).wait_for_exit()


@register_scenario("dynamo-nats-wrong-token", "(?i)authorization violation")
def use_wrong_nats_token(runner):
    start_etcd(runner)
    runner.start_program("nats.out", "nats-server -js --auth first").wait_for_text("Server is ready")
    runner.start_program(WORKER, MOCKER, DYN_REQUEST_PLANE="nats", NATS_AUTH_TOKEN="second").wait_for_exit()


@register_scenario("dynamo-damaged-template", "(?i)syntax error", FRONTEND)
def damage_chat_template(runner):
    path = runner.model / "tokenizer_config.json"
    path.write_text(path.read_text().replace("{% endfor %}", "{% endfro %}"))
    start_etcd(runner)
    frontend = start_frontend(runner)
    runner.start_program(WORKER, MOCKER)
    frontend.wait_for_text("syntax error")
    send_completion()
