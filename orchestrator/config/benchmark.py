"""The `benchmark` and `post_eval` blocks of a recipe."""

import math
from typing import Annotated, Literal

from msgspec import Meta, field

from orchestrator.config.fields import (
    NUMBER_LIST_SHORTHAND,
    AfterValidator,
    ConfigModel,
    EnvVariables,
    FreeMap,
    NonEmptyStr,
    NonNegativeInt,
    PositiveInt,
    SlurmOptions,
)
from orchestrator.config.frontend import PlacementConfig

BenchmarkTypeName = Literal[
    "manual",
    "sa-bench",
    "agentic",
    "custom",
    "sglang-bench",
    "gsm8k",
    "gpqa",
    "mmlu",
    "longbenchv2",
    "lm-eval",
    "router",
    "mooncake-router",
    "trace-replay",
    "agentperf",
]


def _validate_rate(text: str) -> str:
    try:
        rate = float(text.lower().replace(".inf", "inf"))
    except ValueError:
        rate = math.nan
    if not rate > 0:
        raise ValueError(f"{text!r} is not a rate; write requests per second, above 0, or inf")
    return "inf" if math.isinf(rate) else text


class BenchmarkConfig(ConfigModel, frozen=True, kw_only=True):
    """The workload to run against the deployment. Each type uses only some of these keys."""

    type: BenchmarkTypeName = "manual"
    """The benchmark to run. `manual` runs none, and serves until the job is cancelled."""
    placement: PlacementConfig | None = None
    """The node on which the benchmark client runs."""
    colocate_with_frontend: bool = True
    """If the infrastructure services, the frontend and the client ask for `dedicated` nodes, they share one
    extra node. False adds a node for each."""
    stream_output: bool = False
    """Copy the client's output into the job's log."""
    target_service: NonEmptyStr | None = None
    """The name of a service, such as a gateway, to which the client sends its requests instead of the frontend."""
    target_port: Annotated[int, Meta(ge=1, le=65535)] | None = None
    """The port of `target_service`. The default is the port of its readiness probe."""
    concurrencies: Annotated[tuple[PositiveInt, ...], NUMBER_LIST_SHORTHAND] = ()
    """The numbers of requests in flight, as a list or as `4x8x16`. Each gives one benchmark point."""

    isl: PositiveInt | None = None
    """Input sequence length: the prompt tokens of a request."""
    osl: PositiveInt | None = None
    """Output sequence length: the tokens that a request generates."""
    req_rate: Annotated[str, AfterValidator(_validate_rate)] = "inf"
    """Requests per second, with exponentially distributed gaps, or `inf` for no rate limit."""
    random_range_ratio: Annotated[float, Meta(ge=0, le=1)] = 0.8
    """Each request's lengths are drawn between this fraction of `isl` or `osl` and the full value."""
    num_prompts_mult: PositiveInt = 10
    """A point measures this number times its concurrency in requests. For `agentic` it counts sessions, and
    the default is 2."""
    num_warmup_mult: NonNegativeInt = 2
    """A point's warm-up sends this number times its concurrency in requests. For `agentic` it counts
    sessions, and the default is 0."""
    use_chat_template: bool = True
    """Wrap each prompt in the model's chat template."""
    reuse_http_connections: bool = False
    """Keep HTTP connections open between requests."""
    custom_tokenizer: NonEmptyStr | None = None
    """The tokenizer to use instead of the model's default: `glm_moe_dsa`, or a class as `module.Class`."""
    dataset_name: NonEmptyStr = "random"
    """`random` generates the prompts, and `custom` reads them from `dataset_path`."""
    dataset_path: NonEmptyStr | None = None
    """For `sa-bench`, a JSONL file of prompts. For other types, a local copy of their dataset."""
    dataset_cache_dir: NonEmptyStr | None = None
    """srt-slurm's cache of generated prompts."""
    slow_down_sleep_time: float | None = None
    """With the SGLang router: the seconds that decode workers sleep in each step, so that prefill can fill
    their batches."""
    slow_down_wait_time: float | None = None
    """The seconds for which `slow_down_sleep_time` applies."""

    endpoint: Literal["completions", "chat"] = "completions"
    """The OpenAI API endpoint that `sa-bench` calls."""
    seed: Annotated[int, Meta(ge=0, lt=2**32)] = 0
    """The random seed for prompts and arrival times."""

    turns: PositiveInt = 8
    """`agentic`: the number of requests in a session. `isl` is the length of the first."""
    prefix_tokens: NonNegativeInt = 2048
    """`agentic`: the length in tokens of a prefix that sessions share."""
    prefixes: PositiveInt = 4
    """The number of distinct shared prefixes. For `router` the default is 20."""
    turn_tokens: PositiveInt = 512
    """`agentic`: the prompt tokens that each turn after the first adds."""
    think_time_s: Annotated[float, Meta(ge=0)] = 1.0
    """`agentic`: the seconds between a response and the session's next request."""

    command: NonEmptyStr | None = None
    """`custom`: the shell command to run, with `bash -lc`."""
    prepare_command: NonEmptyStr | None = None
    """`custom`: a shell command that runs during bring-up. `command` sees what it installs or writes."""
    score_command: NonEmptyStr | None = None
    """`custom`: a shell command that runs after `command`, once the GPUs are released."""
    score_directives: SlurmOptions = field(default_factory=dict)
    """`custom`: sbatch options for the Slurm job of `score_command`, such as a CPU partition. By default it has the
    job's account, partition and time limit, 4 CPUs and 16 GB."""
    container_image: NonEmptyStr | None = None
    """The image in which the client runs. The default is `model.container`."""
    env: EnvVariables = field(default_factory=dict)
    """Environment variables for the client."""

    num_examples: PositiveInt | None = None
    """Accuracy benchmarks: the number of questions to ask."""
    max_tokens: PositiveInt | None = None
    """Accuracy benchmarks: the maximum length of an answer, in tokens."""
    num_threads: PositiveInt | None = None
    """Accuracy benchmarks: the number of questions in flight."""
    num_shots: NonNegativeInt | None = None
    """`gsm8k`: the number of worked examples in each prompt."""
    repeat: PositiveInt | None = None
    """Accuracy benchmarks: the number of times that each question is asked."""
    temperature: float | None = None
    """`gsm8k`: the sampling temperature."""
    top_p: float | None = None
    """`gsm8k`: the cumulative probability for nucleus sampling."""
    top_k: int | None = None
    """`gsm8k`: the number of candidate tokens for top-k sampling."""
    max_context_length: PositiveInt | None = None
    """`longbenchv2`: skip questions that are longer than this."""
    categories: tuple[str, ...] = ()
    """`longbenchv2`: ask only questions of these categories."""

    ttft_threshold_ms: PositiveInt = 2000
    """Trace replay: a request counts toward goodput only if its time to first token is at most this."""
    itl_threshold_ms: PositiveInt = 25
    """Trace replay: a request counts toward goodput only if its inter-token latency is at most this."""
    mooncake_workload: Literal["mooncake", "conversation", "synthetic", "toolagent"] = "conversation"
    """`mooncake-router`: the public Mooncake trace to replay."""
    trace_file: NonEmptyStr | None = None
    """The trace to replay. For `mooncake-router`, a local copy of the public trace."""
    aiperf_package: NonEmptyStr | None = None
    """The pip requirement with which the AIPerf client is installed."""
    aiperf_args: FreeMap = field(default_factory=dict)
    """Extra command-line flags for AIPerf."""

    num_requests: PositiveInt = 200
    """`router`: the number of requests for each prefix ratio."""
    concurrency: PositiveInt | None = None
    """`router` and `agentperf`: the number of requests in flight."""
    prefix_ratios: Annotated[tuple[Annotated[float, Meta(ge=0, le=1)], ...], NUMBER_LIST_SHORTHAND] = (
        0.1,
        0.3,
        0.5,
        0.7,
        0.9,
    )
    """`router`: the fractions of a prompt that are a shared prefix. Each is measured in turn."""
    agentperf_client_dir: NonEmptyStr | None = None
    """`agentperf`: the directory with a checkout of the client."""
    agentperf_config: NonEmptyStr | None = None
    """`agentperf`: the client's workload file."""


class PostEvalConfig(ConfigModel, frozen=True, kw_only=True):
    """The accuracy evaluation. RUN_EVAL=true runs it after the benchmark, and EVAL_ONLY=true runs it instead."""

    command: tuple[str, ...] = ()
    """A command that replaces the built-in lm-eval run. `{endpoint}` and `{infmax_workspace}` are expanded."""
    passthrough_env: tuple[str, ...] = ()
    """Names of the submitter's environment variables that override the image's values. The evaluation
    inherits all other variables too."""
    tasks: tuple[NonEmptyStr, ...] = ()
    """The lm-eval tasks. The default is gsm8k, or the evaluation of the workspace that INFMAX_WORKSPACE names."""
    args: FreeMap = field(default_factory=dict)
    """Extra command-line flags for lm-eval. `model_args` is added to the generated value."""
    container_image: NonEmptyStr | None = None
    """An image that has lm-eval. The default is `model.container`."""
