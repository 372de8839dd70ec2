"""TileRT: a decode server, which gets each prompt's KV cache from a vLLM prefill worker."""

from typing import Any, override

from orchestrator.engines.arguments import EngineArgs, format_flags, format_json_port, normalize_flags
from orchestrator.engines.base import EnginePlugin
from orchestrator.engines.errors import PlanError
from orchestrator.engines.requirements import ServerSpec
from orchestrator.engines.specs import CachePolicy, InspectionSpec, Parallelism, ProcessSpec, ProgramSpec, WorkerSpec
from orchestrator.model import placeholders
lazy from orchestrator.config.recipe import Recipe
lazy from orchestrator.engines.context import WorkerContext, WorkerPlacement
lazy from orchestrator.engines.dynamo import DynamoCapabilities

TILERT_CONNECTORS = ("TileRTConnector", "TileRTOfficialConnector")
TILERT_PREFILL_MODULE = "tilert.pd_vllm.dynamo_prefill"
"""Tells Dynamo of TILERT_CONNECTORS, and then runs `dynamo.vllm` with the same flags."""

_MODULE = "tilert.pd_vllm.decode_server"


class TileRtEngine(EnginePlugin):
    name = "tilert"
    display_name = "TileRT"
    inspection = InspectionSpec(
        package="tilert",
        distribution="tilert",
        recorded_distributions=("tilert.*",),
        pinned_distributions=("tilert.*",),
        programs=(
            ProgramSpec(name=_MODULE, parser_functions=(f"{_MODULE}:main",)),
            ProgramSpec(name=TILERT_PREFILL_MODULE, parser_functions=("dynamo.vllm.args:parse_args",)),
        ),
    )
    flag_aliases = frozendict(context=("max-seq-len",))
    dynamo_components = ("backend", "decode")
    synthetic_acceptance_prefixes = ("TILERT_SIMULATE_ACC_",)
    accepts_any_context_length = True
    adapts_moe_layers = True

    @override
    def build_worker(self, context: WorkerContext) -> WorkerSpec:
        _check_worker(context)
        placement, ports, dynamo = context.placement, context.deployment.ports, context.settings.dynamo
        user_arguments = []
        for name, value in normalize_flags(context.role.args).items():
            for item in value if isinstance(value, list) else [value]:
                user_arguments += format_flags({name: item})
        processes = []
        for rank, node in enumerate(placement.nodes):
            port, (command, env) = context.allocate_http_port(node), _build_launcher(context, rank)
            control_port = ports.allocate_port(node) if rank else _get_control_port(context, placement)
            flags = {"engine": "tilert", "http-port": port, "ctrl-port": control_port}
            server = ServerSpec(node=node, port=port, bootstrap_port=control_port, gpus=placement.gpus)
            processes.append(
                ProcessSpec(
                    nodes=(node,),
                    gpus=placement.gpus,
                    argv=[*command, *format_flags(flags), *user_arguments],
                    env=env,
                    default_env=dict(dynamo.registration_env) if dynamo else {},
                    port=None if rank or dynamo else port,
                    server=None if rank or dynamo else server,
                    exports_metrics=not rank,
                    instance_count=0 if rank else dynamo.front_procs if dynamo else 1,
                )
            )
        # Nothing shows that a release keeps no prefixes.
        return WorkerSpec(processes=processes, cache=CachePolicy())

    @override
    def get_model_name(self, recipe: Recipe, dynamo: DynamoCapabilities, model_directory: str) -> str | None:
        return recipe.get_engine(recipe.roles.decode).served_model_name if recipe.roles.decode else None

    @override
    def get_parallelism(self, args: EngineArgs, gpu_count: int) -> Parallelism:
        """The model's profile fixes the layout, and no flag states it."""
        return Parallelism(
            rank_count=gpu_count,
            attention_tp=1,
            dense_tp=1,
            expert_groups=1,
            expert_tp=1,
            moe_weight_shards=gpu_count,
            tp_divisors=(),
        )


def has_tilert_handoff(context: WorkerContext) -> bool:
    """Whether this is a prefill worker under Dynamo whose connector must name the TileRT decode worker."""
    recipe = context.deployment.recipe
    decode = recipe.roles.decode
    is_prefill = context.placement.role == "prefill" and context.launch_mode == "dynamo_worker"
    return is_prefill and decode is not None and recipe.get_engine(decode).type == TileRtEngine.name


def build_handoff_fields(context: WorkerContext) -> dict[str, Any]:
    """Return the keys that point a prefill worker's connector at the decode worker."""
    decode = context.find_first_worker("decode")
    return {
        "tilert_host": placeholders.format_ip(decode.leader_node),
        "tilert_ctrl_port": format_json_port(_get_control_port(context, decode)),
        "tilert_dynamo": True,
    }


def _get_control_port(context: WorkerContext, worker: WorkerPlacement) -> str:
    return context.deployment.ports.get_named_port(worker.leader_node, f"{worker.name}-control")


def _build_launcher(context: WorkerContext, rank: int) -> tuple[list[str], dict[str, str]]:
    """Return the command before the server's flags, and its variables."""
    placement = context.placement
    if len(placement.nodes) == 1:
        return ["python", "-m", _MODULE], {}
    host = placeholders.format_ip(placement.leader_node)
    port = context.deployment.ports.get_named_port(placement.leader_node, f"{placement.name}-rendezvous")
    if context.settings.multi_node_launch == "torchrun":
        flags = {
            "nnodes": len(placement.nodes),
            "nproc-per-node": len(placement.gpus),
            "node-rank": rank,
            "master-addr": host,
            "master-port": port,
        }
        return ["torchrun", *format_flags(flags), "-m", _MODULE], {}
    return ["python", "-m", _MODULE], {
        "TILERT_PD_NNODES": str(len(placement.nodes)),
        "TILERT_PD_NODE_RANK": str(rank),
        "TILERT_PD_RDZV": f"{host}:{port}",
    }


def _check_worker(context: WorkerContext) -> None:
    placement, settings, recipe = context.placement, context.settings, context.deployment.recipe
    prefill = recipe.roles.prefill
    if placement.role != "decode" or prefill is None or recipe.get_engine(prefill).type != "vllm":
        raise context.make_setting_error(
            "type",
            "TileRT only decodes, after a vLLM prefill",
            "Give the prefill role `engine: vllm`, and the decode role `engine: tilert`.",
        )
    context.reject_flags("engine", "http-port", "ctrl-port")
    if len(placement.nodes) > 1 and settings.multi_node_launch is None:
        message = f"a TileRT worker spans {len(placement.nodes)} nodes"
        raise context.make_setting_error("multi_node_launch", message, "Add `multi_node_launch: node-env`.")
    if settings.served_model_name not in (None, context.deployment.model_name):
        message = f"served_model_name differs from prefill's, {context.deployment.model_name}"
        raise context.make_setting_error("served_model_name", message, "Remove it.")
    if (context.launch_mode == "dynamo_worker") != (settings.dynamo is not None):
        hint = "Remove it." if settings.dynamo else "Add it, with `front_procs`."
        raise context.make_setting_error("dynamo", "`dynamo` is for the dynamo frontend, which requires it", hint)
    if settings.dynamo and placement.index:
        raise PlanError(
            "under Dynamo, prefill sends every prompt to one TileRT worker, and the recipe has several",
            at=("roles", "decode", "workers"),
            hint="Use one decode worker, or the tilert-router frontend.",
        )
