"""nginx, which spreads requests over several frontends."""

import re
from collections.abc import Sequence

from orchestrator.config.field_schema import differs_from_default
from orchestrator.config.recipe import Recipe
from orchestrator.engines.context import ExecutionContext
from orchestrator.engines.errors import PlanError
from orchestrator.frontends.context import FrontendPlacement
from orchestrator.model import placeholders
from orchestrator.model.plan import ContainerMount, ReadinessProbe, Step
from orchestrator.model.records import replace
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.containers import NO_IMAGE

_MAX_OPEN_FILES = 1048576
_CONTAINER_SCRATCH = "/scratch"
_TEMP_PATHS = ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")

_CONFIG_TEMPLATE = """\
daemon off;
# Run by root, nginx would hand its workers to `nobody`, who cannot enter the job's private folder.
user root;
worker_processes auto;
pid "{scratch}/nginx.pid";
error_log stderr warn;
{limit}
events {{
    worker_connections 65535;
    multi_accept on;
}}

http {{
    access_log off;
    client_max_body_size 45m;
    client_body_buffer_size {body_buffer_size};
    keepalive_timeout {keepalive};
{temp_paths}
{header_maps}
    upstream frontends {{
{balance}{servers}
        keepalive 512;
        keepalive_timeout {keepalive};
    }}

    server {{
        listen {port} backlog={backlog};
        location / {{
            proxy_pass http://frontends;
            proxy_http_version 1.1;
            proxy_set_header Connection "";
{header_settings}            proxy_buffering off;
            proxy_request_buffering {request_buffering};
            proxy_read_timeout 24h;
            proxy_send_timeout 24h;
        }}
    }}
}}
"""
_MAP_TEMPLATE = """\
    map {source} {target} {{
        "" {if_empty};
        default {otherwise};
    }}
"""
_HEADER_PATTERN = r"[A-Za-z0-9-]+"
_DYNAMO_SESSION_HEADER = "x-dynamo-session-id"
_DYNAMO_FINAL_HEADER = "X-Dynamo-Session-Final"


def add_nginx(
    builder: PlanBuilder, frontends: Sequence[FrontendPlacement], node: int, port: str, *, after: tuple[str, ...]
) -> str:
    """Add nginx on `port` of `node`, and return its step's name."""
    frontend = builder.inputs.recipe.frontend
    execution, scratch = _resolve_execution(builder)
    raises_limit = (
        builder.inputs.cluster.nginx_raise_ulimit
        if frontend.nginx_raise_ulimit is None
        else frontend.nginx_raise_ulimit
    )
    header_maps, header_settings = _build_session_directives(builder.inputs.recipe)
    builder.files["nginx.conf"] = _CONFIG_TEMPLATE.format(
        scratch=scratch,
        limit=f"worker_rlimit_nofile {_MAX_OPEN_FILES};\n" if raises_limit else "",
        keepalive=_get_validated_setting(
            builder.inputs.recipe, "nginx_keepalive_timeout", r"(\d+(ms|[smhd]))*\d*", "600s"
        ),
        temp_paths="".join(f'    {kind}_temp_path "{scratch}/nginx-{kind}";\n' for kind in _TEMP_PATHS),
        header_maps=header_maps,
        header_settings=header_settings,
        backlog=frontend.nginx_listen_backlog,
        request_buffering="on" if frontend.nginx_request_buffering else "off",
        body_buffer_size="1m" if frontend.nginx_request_buffering else "4m",
        balance="        hash $session_key consistent;\n" if frontend.nginx_session_affinity else "",
        # A frontend that was still starting when it was first tried must not be skipped for ten seconds.
        servers="\n".join(
            f"        server {placeholders.format_ip(each.node)}:{each.port} max_fails=0;" for each in frontends
        ),
        port=port,
    )
    step = Step(
        name="nginx",
        role="nginx",
        nodes=(node,),
        argv=("nginx", "-e", "stderr", "-c", f"{execution.log_directory}/nginx.conf"),
        log=f"{placeholders.format_host(node)}_nginx.out",
        # Each stream holds two descriptors, and the usual soft limit is 1,024.
        preamble=(f"ulimit -n {_MAX_OPEN_FILES if raises_limit else '$(ulimit -Hn)'}",),
        after=after,
        ready=(ReadinessProbe(kind="tcp", target=f"{placeholders.format_ip(node)}:{port}"),),
    )
    return builder.add_step(step, execution)


def _format_header_variable(header: str) -> str:
    return f"$http_{header.lower().replace('-', '_')}"


def _build_session_directives(recipe: Recipe) -> tuple[str, str]:
    """Return the `map` blocks for session affinity, and the directives that rewrite a request's headers."""
    frontend, parent_key = recipe.frontend, "nginx_session_affinity_parent_header"
    header = _get_validated_setting(recipe, "nginx_session_affinity_header", _HEADER_PATTERN, "X-Session-ID")
    session = root = _format_header_variable(header)
    parent, maps, rewritten_headers = session, [], {}
    if frontend.nginx_session_affinity_parent_header:
        parent = _format_header_variable(_get_validated_setting(recipe, parent_key, _HEADER_PATTERN, "X-Parent-ID"))
    if parent != session:
        root = "$root_session"
        maps.append((parent, root, session, parent))
    elif frontend.nginx_tree_affinity:
        raise PlanError(
            "`nginx_tree_affinity` needs a parent header that differs from the session header",
            at=("frontend", "nginx_tree_affinity"),
            hint=f"Set `{parent_key}`.",
        )
    if frontend.nginx_session_affinity:
        # Requests without a session are distributed, instead of all reaching one frontend.
        maps.append((root, "$session_key", "$request_id", root))
    if frontend.nginx_tree_affinity:
        rewritten_headers[header] = root
        if header.lower() == _DYNAMO_SESSION_HEADER:
            # A child's last request must not end its parent's session. nginx omits an empty header.
            maps.append((parent, "$session_final", _format_header_variable(_DYNAMO_FINAL_HEADER), '""'))
            rewritten_headers[_DYNAMO_FINAL_HEADER] = "$session_final"
    return (
        "".join(
            _MAP_TEMPLATE.format(source=source, target=target, if_empty=if_empty, otherwise=otherwise)
            for source, target, if_empty, otherwise in maps
        ),
        "".join(f"            proxy_set_header {name} {value};\n" for name, value in rewritten_headers.items()),
    )


def _resolve_execution(builder: PlanBuilder) -> tuple[ExecutionContext, str]:
    """Also return the scratch directory. A job without containers uses the node's nginx, unless it names an image."""
    frontend = builder.inputs.recipe.frontend
    has_custom_image = differs_from_default(frontend, "nginx_container")
    if builder.containers.reference == NO_IMAGE and (not has_custom_image or builder.inputs.cluster.runtime == "none"):
        return ExecutionContext(), placeholders.SCRATCH
    execution = builder.containers.resolve_auxiliary(frontend.nginx_container, "nginx")
    if execution.container is None:
        return ExecutionContext(), placeholders.SCRATCH
    mounts = (
        ContainerMount(source=placeholders.LOGS, target=execution.log_directory),
        ContainerMount(source=placeholders.SCRATCH, target=_CONTAINER_SCRATCH),
    )
    return ExecutionContext(
        container=replace(execution.container, mounts=mounts), log_directory=execution.log_directory
    ), _CONTAINER_SCRATCH


def _get_validated_setting(recipe: Recipe, key: str, pattern: str, example: str) -> str:
    """Return `frontend.<key>`. Raise PlanError unless it is safe to write into nginx's configuration."""
    value: str = getattr(recipe.frontend, key)
    if not re.fullmatch(pattern, value):
        raise PlanError(f"nginx cannot use {value!r} as {key}", at=("frontend", key), hint=f"Write it like {example}.")
    return value
