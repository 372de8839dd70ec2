"""The `frontend` block of a recipe.

`FRONTEND_TYPES` holds all that this package knows about each frontend. A new one needs an entry there, and a field in
`FrontendConfig` for each key of its own.
"""

from typing import Annotated, Literal

from msgspec import Struct, field

from orchestrator.config.fields import (
    BeforeValidator,
    ConfigModel,
    EnvVariables,
    FreeMap,
    NonEmptyStr,
    NonNegativeInt,
    OneOf,
    PositiveInt,
)
from orchestrator.config.roles import Schema1Defaults
from orchestrator.config.validation.model_builder import BOOLEAN_WORDS


class FrontendSchema(Struct, frozen=True, kw_only=True):
    """What a recipe may say about one frontend."""

    keys: tuple[str, ...] = ()
    """The fields of `FrontendConfig` that only this frontend uses."""
    serves_workers: bool = True
    uses_dynamo: bool = False
    """The workers run under Dynamo."""
    runs_dynamo: bool = False
    """The frontend's process is Dynamo's, so Dynamo is installed in the image."""
    has_process: Literal["always", "if_disaggregated", "never"] = "always"
    """Without a process of its own, the only worker serves clients directly."""
    has_own_image: bool = True
    """The process runs in `container_image`. If False, it always runs in the model's image."""
    router_type: str | None = None
    """The frontend that this name means in schema 1, and in schema 2 unless there is one aggregated worker."""
    schema_1_defaults: Schema1Defaults = Schema1Defaults()


DEFAULT_FRONTEND = "dynamo"
_ROUTER_POLICY_KEYS = ("router_policy_config", "worker_selection")
FRONTEND_TYPES = {
    "dynamo": FrontendSchema(keys=_ROUTER_POLICY_KEYS, uses_dynamo=True, runs_dynamo=True, has_own_image=False),
    "dynamo-direct": FrontendSchema(keys=_ROUTER_POLICY_KEYS, runs_dynamo=True, has_own_image=False),
    "sglang-router": FrontendSchema(),
    "sglang": FrontendSchema(has_process="never", router_type="sglang-router"),
    "vllm": FrontendSchema(has_process="never"),
    "trtllm_serve": FrontendSchema(
        keys=("ctx_router", "gen_router", "server_config_extra"),
        has_process="if_disaggregated",
        has_own_image=False,
        schema_1_defaults=Schema1Defaults(args_without_observability={"return_perf_metrics": None}),
    ),
    "none": FrontendSchema(serves_workers=False),
    "vllm-router": FrontendSchema(),
    "sgl-router": FrontendSchema(),
    "smg": FrontendSchema(),
    "llm-d": FrontendSchema(keys=("epp_config",)),
    "atomesh": FrontendSchema(),
    "tilert-router": FrontendSchema(),
    "infera": FrontendSchema(),
}


class PlacementConfig(ConfigModel, frozen=True, kw_only=True):
    """The node on which a frontend or a benchmark client runs."""

    node: Literal["head", "first_decode", "last_decode", "dedicated"] = "head"
    """The job's head node, the first or last decode node, or a `dedicated` node that is added to the job."""


def _convert_numa_switch(value: object) -> object:
    is_enabled = BOOLEAN_WORDS.get(str(value).lower())
    return value if is_enabled is None else [0] * is_enabled


class FrontendConfig(ConfigModel, frozen=True, kw_only=True):
    """The server or router to which clients send requests."""

    type: Annotated[str, OneOf(FRONTEND_TYPES)] = DEFAULT_FRONTEND
    """The kind of frontend. With `sglang` and `vllm`, one aggregated worker serves clients without a router.
    `none` runs only services."""
    enable_multiple_frontends: bool = True
    """If the job has several worker nodes, run several frontends behind nginx."""
    num_additional_frontends: NonNegativeInt | None = None
    """The number of frontends in addition to the first. On worker nodes it is a maximum, 9 by default. On a dedicated
    node, where all of Dynamo's frontends run, the default is 1."""
    load_balancer: Literal["nginx", "client"] = "nginx"
    """What distributes requests among several frontends. With `client`, no nginx runs, and a `custom` benchmark gets
    their URLs in `SRT_FRONTEND_URLS`."""
    args: FreeMap = field(default_factory=dict)
    """The frontend's command-line flags. For a router with a static worker list, a list value repeats its flag."""
    env: EnvVariables = field(default_factory=dict)
    """Environment variables for the frontend."""
    placement: PlacementConfig | None = None
    """The node on which the frontend runs, if there is only one."""
    container_image: NonEmptyStr | None = None
    """The image in which the router runs. The default is `model.container`, which Dynamo's frontend and `trtllm_serve`
    always use."""
    numa_bind: Annotated[tuple[NonNegativeInt, ...], BeforeValidator(_convert_numa_switch)] = ()
    """The NUMA nodes to which the frontends on one node are pinned, in turn. True means `[0]`."""
    nginx_container: NonEmptyStr = "nginx:1.27.4"
    """The image in which nginx runs."""
    nginx_session_affinity: bool = False
    """Make nginx route requests with the same session header to the same frontend."""
    nginx_session_affinity_header: NonEmptyStr = "X-Dynamo-Session-ID"
    """The HTTP header that identifies a session."""
    nginx_session_affinity_parent_header: NonEmptyStr | None = None
    """An HTTP header that names a request's parent session. If a request has it, it selects the frontend."""
    nginx_tree_affinity: bool = False
    """Make nginx replace the session header with the parent header, so that a request joins its parent's session."""
    nginx_listen_backlog: PositiveInt = 65535
    """The backlog of nginx's listening socket. The kernel limits it to `net.core.somaxconn`."""
    nginx_request_buffering: bool = True
    """False makes nginx forward a request's body while it arrives."""
    nginx_keepalive_timeout: NonEmptyStr = "600s"
    """How long nginx keeps an idle connection open."""
    nginx_raise_ulimit: bool | None = None
    """Raise nginx's limit of open files to 1,048,576. The default is the cluster's `nginx_raise_ulimit`."""
    ctx_router: FreeMap | None = None
    """`trtllm_serve`: router settings for the context (prefill) servers."""
    gen_router: FreeMap | None = None
    """`trtllm_serve`: router settings for the generation (decode) servers."""
    server_config_extra: FreeMap = field(default_factory=dict)
    """`trtllm_serve`: extra keys for the server's configuration file."""
    router_policy_config: NonEmptyStr | FreeMap | None = None
    """Dynamo: the document for `--router-policy-config`, or its path. A relative path starts at `/configs`."""
    worker_selection: FreeMap | None = None
    """Dynamo: short for `router_policy_config: {worker_selection: ...}`."""
    epp_config: FreeMap | None = None
    """`llm-d`: the endpoint picker's `EndpointPickerConfig`, without its discovery plug-in."""
