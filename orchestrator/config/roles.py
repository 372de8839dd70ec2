"""The `engine`, `roles` and `dynamo` blocks of a recipe.

`ENGINE_TYPES` holds all that this package knows about each engine. A new one needs an entry there, and a field in
`EngineConfig` for each key of its own.
"""

from collections.abc import Mapping
from typing import Annotated, Any, Literal

from msgspec import Meta, Struct, field

from orchestrator.config.fields import (
    AfterValidator,
    BeforeValidator,
    ConfigModel,
    EnvVariables,
    FreeMap,
    NonEmptyStr,
    NonNegativeInt,
    OneOf,
    PortNumber,
    PositiveInt,
    PositiveSeconds,
    SlurmOptions,
    allow_shorthand,
)
lazy from orchestrator.config.recipe import Recipe


class Schema1Defaults(Struct, frozen=True, kw_only=True):
    """Values that a schema 1 recipe gets for keys that it omits, where schema 2 has another default."""

    engine: Mapping[str, Any] = frozendict()
    """Keys of the `engine` block."""
    args: Mapping[str, Any] = frozendict()
    """Keys of each role's `args`."""
    engine_with_observability: Mapping[str, Any] = frozendict()
    args_without_observability: Mapping[str, Any] = frozendict()


class EngineSchema(Struct, frozen=True, kw_only=True):
    """What a recipe may say about one engine."""

    keys: tuple[str, ...] = ()
    """The fields of `EngineConfig` that the engine uses, other than `type`."""
    has_sidecar: bool = False
    """Dynamo has a sidecar for the engine's native server."""
    publishes_kv_events: bool = False
    """A role's `kv_events` has an effect."""
    schema_1_defaults: Schema1Defaults = Schema1Defaults()


DEFAULT_ENGINE = "sglang"
DEFAULT_SIDECAR_ENGINES: tuple[str, ...] = ()
"""Under Dynamo, these engines run with a sidecar unless the recipe says `sidecar: false`."""
ENGINE_TYPES = {
    "sglang": EngineSchema(
        has_sidecar=True, publishes_kv_events=True, schema_1_defaults=Schema1Defaults(args={"enable-metrics": False})
    ),
    "vllm": EngineSchema(
        keys=(
            "connector",
            "dp_launch_mode",
            "allow_prefill_decode_colocation",
            "allow_prefill_decode_colocation_across_nodes",
            "set_visible_devices",
            "vllm_serve_binary",
            "failover",
        ),
        has_sidecar=True,
        publishes_kv_events=True,
    ),
    "trtllm": EngineSchema(
        keys=(
            "served_model_name",
            "publish_metrics",
            "publish_events_and_metrics",
            "numa_memory_bind",
            "numa_cpu_bind",
            "sequential_node_start",
        ),
        has_sidecar=True,
        publishes_kv_events=True,
        schema_1_defaults=Schema1Defaults(
            engine={"publish_metrics": False},
            engine_with_observability={"publish_events_and_metrics": True},
            args_without_observability={"enable_iter_perf_stats": None},
        ),
    ),
    "mocker": EngineSchema(
        keys=(
            "engine_type",
            "speedup_ratio",
            "decode_speedup_ratio",
            "data_parallel_size",
            "num_gpu_blocks_override",
            "max_num_seqs",
            "max_num_batched_tokens",
            "num_workers",
            "enable_prefix_caching",
            "enable_chunked_prefill",
            "block_size",
            "startup_time",
            "kv_transfer_bandwidth",
            "kv_cache_dtype",
            "preemption_mode",
        )
    ),
    "tokenspeed": EngineSchema(),
    "atom": EngineSchema(keys=("connector", "mooncake_protocol")),
    "tilert": EngineSchema(keys=("served_model_name", "multi_node_launch", "dynamo")),
}


class TileRtDynamoConfig(ConfigModel, frozen=True, kw_only=True):
    """How a TileRT decode worker registers with Dynamo's frontend."""

    front_procs: PositiveInt
    """The number of processes that this TileRT release registers for one worker. Readiness waits for that many."""
    registration_env: EnvVariables = field(default_factory=dict)
    """Environment variables for those processes. The role's `env` overrides them."""


class EngineConfig(ConfigModel, frozen=True, kw_only=True):
    """The inference engine. `engine: vllm` is short for `engine: {type: vllm}`."""

    type: Annotated[str, OneOf(ENGINE_TYPES)] = DEFAULT_ENGINE
    """The engine that the workers run."""

    connector: str | None = "nixl"
    """vLLM: the KV transfer connector. Give `nixl`, `mooncake`, `moriio`, `lmcache`, `lmcache-mp`, `kvbm`, or the
    JSON for `--kv-transfer-config`. Null or `none` adds no connector. ATOM has only `mooncake`."""
    dp_launch_mode: Literal["per_node", "per_gpu"] = "per_node"
    """vLLM: with data parallelism, start one process per node or one per GPU."""
    allow_prefill_decode_colocation: bool = False
    """vLLM: place the prefill and decode workers on one node if they all fit."""
    allow_prefill_decode_colocation_across_nodes: bool = False
    """vLLM: let prefill and decode workers share nodes even if they need more than one."""
    set_visible_devices: bool = False
    """vLLM: select GPUs with CUDA_VISIBLE_DEVICES (true) or with `--device-ids` (false). If the key is
    omitted, `--device-ids` is used only when vLLM is known to be 0.24 or later."""
    vllm_serve_binary: NonEmptyStr = "vllm"
    """vLLM: the executable whose `serve` command runs with the `vllm` frontend."""
    failover: FreeMap | None = None
    """vLLM: settings of standby (shadow) engines."""

    served_model_name: str | None = None
    """TRT-LLM and TileRT: the model name that clients use. The default is the name of the model's directory."""
    publish_metrics: bool = True
    """TRT-LLM: pass `--publish-metrics` to Dynamo workers."""
    publish_events_and_metrics: bool = False
    """TRT-LLM: pass `--publish-events-and-metrics` instead of `--publish-metrics`."""
    numa_memory_bind: bool | Literal["local", "preferred"] | None = None
    """TRT-LLM: true binds memory to NUMA nodes 0 and 1, which is the default for prefill and decode workers on
    GB200, GB300 and Vera Rubin. With `numa_cpu_bind`, `local` binds each rank's memory to its GPU's NUMA node, and
    `preferred` lets it spill to the others."""
    numa_cpu_bind: bool = False
    """TRT-LLM: pin each rank to the CPUs that are local to its GPU."""
    sequential_node_start: NonNegativeInt = 0
    """TRT-LLM: the number of workers on a node that start at a time. 0 starts all at once."""

    mooncake_protocol: Literal["rdma", "tcp"] | None = None
    """ATOM: the transport protocol that Mooncake uses."""

    multi_node_launch: Literal["node-env", "torchrun"] | None = None
    """TileRT: how a decode worker that spans nodes starts its ranks. Without it, a worker must fit on one node."""
    dynamo: TileRtDynamoConfig | None = None
    """TileRT: registration with the `dynamo` frontend, which requires it."""

    engine_type: str = "vllm"
    """Mocker: the engine whose scheduler is simulated."""
    speedup_ratio: float = 100.0
    """Mocker: the factor by which it runs faster than the simulated engine."""
    decode_speedup_ratio: float = 1.0
    """Mocker: an additional speed-up factor for decode steps."""
    data_parallel_size: PositiveInt = 1
    """Mocker: the number of data-parallel ranks."""
    num_gpu_blocks_override: PositiveInt = 16384
    """Mocker: the number of KV cache blocks."""
    max_num_seqs: PositiveInt = 256
    """Mocker: the maximum number of sequences in a batch."""
    max_num_batched_tokens: PositiveInt = 8192
    """Mocker: the maximum number of tokens in a batch."""
    num_workers: PositiveInt = 1
    """Mocker: the number of simulated workers in each process."""
    enable_prefix_caching: bool = True
    """Mocker: reuse the cached KV blocks of a prompt's prefix."""
    enable_chunked_prefill: bool = True
    """Mocker: split the prefill of a long prompt over several steps."""
    block_size: PositiveInt | None = None
    """Mocker: the number of tokens in a KV cache block."""
    startup_time: float | None = None
    """Mocker: the simulated start-up time, in seconds."""
    kv_transfer_bandwidth: float | None = None
    """Mocker: the bandwidth of the KV transfer from prefill to decode, in GB/s."""
    kv_cache_dtype: str | None = None
    """Mocker: the data type of the KV cache."""
    preemption_mode: str | None = None
    """Mocker: which request is preempted when the KV cache is full."""


class RestartConfig(ConfigModel, frozen=True, kw_only=True):
    """When to restart a worker that exits. `restart: on-failure` is short for `restart: {policy: on-failure}`."""

    policy: Literal["never", "on-failure", "always"] = "never"
    """Which exits cause a restart."""
    max_restarts: NonNegativeInt = 3
    """The maximum number of restarts. After that, the role's `critical` decides whether the job fails."""
    backoff_seconds: Annotated[float, Meta(ge=0)] = 10.0
    """The delay before the first restart. It doubles with each further restart."""
    max_backoff_seconds: Annotated[float, Meta(ge=0)] = 300.0
    """The maximum delay before a restart."""


def _wrap_flat_list(value: object) -> object:
    return [value] if isinstance(value, list) and not any(isinstance(item, list) for item in value) else value


def _sort_keys(args: FreeMap) -> FreeMap:
    """srt-slurm sorts a role's flags, which decides between two aliases, or between `x` and `no-x`."""
    return dict(sorted(args.items(), key=lambda item: str(item[0])))


class RoleConfig(ConfigModel, frozen=True, kw_only=True):
    """The workers of one role: `prefill`, `decode` or `agg`."""

    nodes: PositiveInt | Literal["colocate"] | None = None
    """The number of nodes that the role adds to the job. For `agg` the default is 1. For `decode`, `colocate`
    uses the spare GPUs of the prefill nodes."""
    workers: PositiveInt | None = None
    """The number of workers. Each is one replica of the model."""
    gpus: PositiveInt | None = None
    """The number of GPUs for each worker. The default is `nodes * gpus_per_node // workers`."""
    gpu_indices: Annotated[tuple[tuple[NonNegativeInt, ...], ...], BeforeValidator(_wrap_flat_list)] | None = None
    """The GPUs of a worker that uses part of a node, such as `[0, 2]`. A list of lists, such as `[[0, 2], [1, 3]]`,
    places that many workers on each node."""
    env: EnvVariables = field(default_factory=dict)
    """Environment variables for the workers. `{node}` and `{node_id}` are expanded."""
    args: Annotated[FreeMap, AfterValidator(_sort_keys)] = field(default_factory=dict)
    """The engine's command-line flags, or for TRT-LLM the contents of its configuration file. They are passed in
    alphabetical order."""
    extra_args: tuple[str, ...] = ()
    """Extra command-line arguments for `trtllm-serve`."""
    kv_events: bool | FreeMap | None = None
    """Publish KV cache events over ZMQ. A map adds its fields to `--kv-events-config`."""
    mooncake_store_config: FreeMap = field(default_factory=dict)
    """vLLM and TRT-LLM: keys that override the `store_config` of the `mooncake-master` service for this role."""
    srun_options: SlurmOptions = field(default_factory=dict)
    """`srun` options for this role. They override the recipe's `srun_options`."""
    container: NonEmptyStr | None = None
    """The image for this role. The default is `model.container`."""
    engine: Annotated[EngineConfig, allow_shorthand("type")] | None = None
    """The engine for this role, if the recipe has no top-level `engine`."""
    sidecar: bool | None = None
    """Run the engine's native server with a Dynamo sidecar. It applies to the whole job, so roles must agree."""
    critical: bool = True
    """Fail the job if a worker of this role exits."""
    restart: Annotated[RestartConfig, allow_shorthand("policy")] | None = None
    """When to restart a worker that exits."""


class RolesConfig(ConfigModel, frozen=True, kw_only=True):
    """A disaggregated deployment has `prefill` and `decode`. An aggregated one has only `agg`."""

    prefill: RoleConfig | None = None
    """Workers that process prompts and transfer the KV cache to decode workers."""
    decode: RoleConfig | None = None
    """Workers that generate output tokens."""
    agg: RoleConfig | None = None
    """Aggregated workers, which do both prefill and decode."""

    def get_present(self) -> dict[str, RoleConfig]:
        """Return the roles that the recipe defines, by name, with prefill first."""
        return {name: role for name in ("prefill", "decode", "agg") if (role := getattr(self, name))}


class DynamoSource(ConfigModel, frozen=True, kw_only=True):
    """Where to install Dynamo from. Give one of `pypi`, `wheel` and `rev`."""

    pypi: NonEmptyStr | None = None
    """A version that is released on PyPI."""
    wheel: NonEmptyStr | None = None
    """A version whose wheels are downloaded in advance."""
    rev: NonEmptyStr | None = None
    """A Git commit, tag or pull request ref to build from source."""
    git: NonEmptyStr | None = None
    """The Git repository that has `rev`. The default is Dynamo's own."""
    sha: NonEmptyStr | None = None
    """The commit to which `rev` resolves, if it is already known."""
    patches: tuple[str, ...] = ()
    """Cargo dependency lines that replace the original ones in the build."""
    router_plugin_crate: NonEmptyStr | None = None
    """A Rust crate of routing policies to link into the build. A relative path starts at `/configs`."""


class DynamoConfig(ConfigModel, frozen=True, kw_only=True):
    """The Dynamo installation and settings for the `dynamo` frontend and its workers."""

    install: bool = True
    """Install Dynamo into the image. False uses the version that the image already has."""
    source: DynamoSource | None = None
    """The version to install. The default is release 0.8.0, or 1.4.2 for the mocker."""
    top_of_tree: bool = False
    """Build Dynamo from its latest commit."""
    request_plane: Literal["tcp", "nats", "http"] = "tcp"
    """The transport for requests from the frontend to the workers."""
    event_plane: Literal["nats", "zmq"] | None = None
    """The transport for events. By default, Dynamo chooses."""
    sidecar: bool = False
    """Run each engine's native server with a Dynamo sidecar."""
    sidecar_port: PortNumber | None = None
    """The gRPC port of the first engine on each node, to which its sidecar connects. The default is a free port."""
    sidecar_startup_timeout: PositiveSeconds | None = None
    """The seconds that a sidecar waits for its engine's gRPC port. The default is the timeout of the bring-up."""
    sidecar_args: tuple[str, ...] = ()
    """Extra command-line arguments for the sidecar."""
    sidecar_binary: str | None = None
    """The sidecar's executable."""
    sidecar_context_length: PositiveInt | None = None
    """TRT-LLM: the context length that the sidecar advertises. The default is the role's `max_seq_len`."""


def uses_sidecar(recipe: Recipe) -> bool:
    """Whether the workers are native servers, each with a Dynamo sidecar."""
    roles = recipe.roles.get_present().values()
    choices = [role.sidecar for role in roles if role.sidecar is not None]
    if choices or "sidecar" in recipe.dynamo.given or recipe.dynamo.sidecar:
        return recipe.dynamo.sidecar or any(choices)
    engine_types = {recipe.get_engine(role).type for role in roles}
    return recipe.frontend.type == "dynamo" and bool(roles) and engine_types.issubset(DEFAULT_SIDECAR_ENGINES)
