"""The interface of an engine. An engine subclasses `EnginePlugin` and is listed in `registry.ENGINES`."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Any, ClassVar, Literal

from orchestrator.engines.arguments import EngineArgs, normalize_flag_name, normalize_flags, omit_flags
from orchestrator.engines.specs import (
    HubArgument,
    InspectionSpec,
    MetricNames,
    Parallelism,
    ProfilerSettings,
    ProfilerSupport,
    ProfilerWindow,
    StoreConfigFile,
    WorkerSpec,
)
lazy from orchestrator.config.recipe import Recipe
lazy from orchestrator.config.roles import EngineConfig
lazy from orchestrator.engines.context import WorkerContext
lazy from orchestrator.engines.dynamo import DynamoCapabilities

SIMULATED_KV_TRANSFER = "the KV transfer is simulated"
SIMULATED_EXPERT_ROUTING = "expert routing is simulated"


class EnginePlugin(ABC):
    """All that slurmserve knows about one engine. Only the attributes without a default are required."""

    name: ClassVar[str]
    """The value of `engine.type`."""
    display_name: ClassVar[str]
    inspection: ClassVar[InspectionSpec]
    flag_aliases: ClassVar[Mapping[str, tuple[str, ...]]] = frozendict()
    """The flags of each setting: `tp`, `pp`, `dp`, `ep`, `attention_dp`, `dp_attention`, `context`,
    `memory_share`, `page_size`, `kv_dtype`, `state_dtype`, `transfer` and `overrides`."""
    metrics: ClassVar[MetricNames] = MetricNames()
    counter_lag_s: ClassVar[float] = 0.0
    """How long a finished request may be missing from `metrics`, if the engine refreshes them periodically."""
    profiler: ClassVar[ProfilerSupport] = ProfilerSupport()
    is_simulated: ClassVar[bool] = False
    """The engine loads no weights and uses no GPU, so its results say nothing about a real one."""

    dynamo_components: ClassVar[tuple[str, ...]] = ()
    """The components as which Dynamo registers a decode or aggregated worker. Empty if Dynamo cannot run it."""
    registers_while_loading: ClassVar[bool] = False
    """An instance appears in etcd before it can serve, and publishes its model card once it can."""
    supports_kvbm: ClassVar[bool] = False
    """The engine can use Dynamo's KV block manager."""
    mooncake_pool_keys: ClassVar[tuple[str, ...]] = ()
    """The keys on which all Mooncake Store clients must agree. Empty if a role can have no keys of its own."""
    extra_args_program: ClassVar[str | None] = None
    """If given, a role's `extra_args` are for this server alone, and a worker under Dynamo does not get them."""
    runs_on_cpu: ClassVar[bool] = False
    """The engine has a CPU build, which the lab can install."""
    includes_run_eval: ClassVar[bool] = False
    """The engine's image has SGLang's `run_eval` client."""

    draft_model_flags: ClassVar[tuple[HubArgument, ...]] = ()
    draft_model_config_keys: ClassVar[tuple[HubArgument, ...]] = ()
    """Keys inside `speculative-config`."""
    synthetic_acceptance_prefixes: ClassVar[tuple[str, ...]] = ()
    """Prefixes of the variables that fix the speculative acceptance rate."""
    synthetic_acceptance_flags: ClassVar[tuple[str, ...]] = ()
    """The flags that do so."""
    simulation_patterns: ClassVar[Mapping[str, str]] = frozendict()
    """Regular expressions for the settings that make the output text meaningless, each with the reason."""
    simulation_variables: ClassVar[Mapping[str, str]] = frozendict()
    """Variables that make the output text meaningless when they are enabled, each with the reason."""

    default_settings: ClassVar[Mapping[str, str]] = frozendict()
    """What the engine uses for an absent setting, whatever the model."""
    state_dtype_variable: ClassVar[str | None] = None
    """If given, an absent `state_dtype` comes from this variable, and then from the checkpoint."""
    context_override_variable: ClassVar[str | None] = None
    """The variable that allows a context longer than the model's."""
    accepts_any_context_length: ClassVar[bool] = False
    """A `context` setting takes effect even if it exceeds the model's length."""
    requires_even_experts: ClassVar[bool] = False
    """The model cannot load unless the expert-parallel size divides the expert count."""
    packs_ranks: ClassVar[bool] = False
    """A worker is one MPI step with a rank for each GPU, so it may use a different number of GPUs on each node."""
    adapts_moe_layers: ClassVar[bool] = False
    """The engine chooses valid sizes for the shared and dense layers of a mixture-of-experts model."""

    @abstractmethod
    def build_worker(self, context: WorkerContext) -> WorkerSpec:
        """Return the worker's processes. Raise PlanError for flags that cannot run."""

    def build_store_config(self, context: WorkerContext, shared: Mapping[str, Any]) -> StoreConfigFile | None:
        """Return the file of the worker's Mooncake Store client, if it reads one. `shared` is `store_config`.

        The planner adds the role's own keys and the master's address.
        """
        return None

    def get_model_name(self, recipe: Recipe, dynamo: DynamoCapabilities, model_directory: str) -> str | None:
        """Return the name that clients use, or None for the name of the model's directory."""
        for role in recipe.roles.get_present().values():
            if name := normalize_flags(role.args).get("served-model-name"):
                return str(name[0] if isinstance(name, list) else name)
        return None

    def get_colocation(self, settings: EngineConfig) -> Literal["never", "one_node", "always"]:
        """Return when prefill and decode are packed onto the same nodes, whatever the roles' `nodes` say."""
        return "never"

    def parse_args(self, args: Mapping[str, Any]) -> EngineArgs:
        return EngineArgs(args, self.flag_aliases)

    def get_parallelism(self, args: EngineArgs, gpu_count: int) -> Parallelism:
        """`gpu_count` is one worker's, for an engine whose flags do not state every size."""
        tp, pp, ep = map(args.get_size, ("tp", "pp", "ep"))
        has_dp_attention = args.is_enabled("dp_attention")
        replica_count = 1 if has_dp_attention else args.get_size("dp")
        cp = args.get_size("context-parallel-size") * args.get_size("prefill-context-parallel-size")
        return Parallelism(
            rank_count=tp * pp * replica_count * cp,
            attention_tp=1 if has_dp_attention else tp,
            dense_tp=tp,
            expert_groups=ep,
            expert_tp=max(tp // ep, 1),
            moe_weight_shards=tp * pp,
        )

    def split_synthetic_acceptance(self, args: Mapping[str, Any]) -> tuple[Mapping[str, Any], dict[str, str]]:
        """Return `args` without the settings that fix the speculative acceptance rate, and those settings."""
        keys = [key for key in args if normalize_flag_name(key) in self.synthetic_acceptance_flags]
        return omit_flags(args, *keys), {key: str(args[key]) for key in keys if args[key] not in (None, False)}

    def configure_profiler(self, window: ProfilerWindow) -> ProfilerSettings:
        """Called for the types `torch` and `nsys`, if `profiler` lists them."""
        return ProfilerSettings()
