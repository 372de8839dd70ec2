"""The configuration of the Envoy that takes llm-d's client requests."""

import json
from typing import Any

_TYPE_PREFIX = "type.googleapis.com/envoy.extensions."
_EXT_PROC = "envoy.filters.http.ext_proc"
_HTTP_OPTIONS = "upstreams.http.v3.HttpProtocolOptions"
# Each request holds a worker connection and an EPP stream, and Envoy's default limits are 1,024.
_LIMITS = {"thresholds": [dict.fromkeys(("max_connections", "max_pending_requests", "max_requests"), 40000)]}


def _build_message(type_name: str, **fields: Any) -> dict[str, Any]:
    return {"@type": _TYPE_PREFIX + type_name, **fields}


def _build_extension(name: str, type_name: str, **fields: Any) -> dict[str, Any]:
    return {"name": name, "typed_config": _build_message(type_name, **fields)}


def _build_address(host: str, port: str) -> dict[str, Any]:
    """Protobuf's JSON accepts a number as a string."""
    return {"socket_address": {"address": host, "port_value": port}}


def render_envoy_config(port: str, epp_port: str, access_log_path: str) -> str:
    """Return JSON. There is no admin listener, through which any user of the cluster could stop Envoy."""
    routes = [
        # A scrape that reached a random worker would mix the counters of several.
        {
            "match": {"path": "/metrics"},
            "direct_response": {"status": 404},
            "typed_per_filter_config": {
                _EXT_PROC: _build_message("filters.http.ext_proc.v3.ExtProcPerRoute", disabled=True)
            },
        },
        {"match": {"prefix": "/"}, "route": {"cluster": "workers", "timeout": "0s"}},
    ]
    processing_mode = {
        f"{direction}_{part}_mode": "FULL_DUPLEX_STREAMED" if part == "body" else "SEND"
        for direction in ("request", "response")
        for part in ("header", "body", "trailer")
    }
    connection_manager = _build_extension(
        "envoy.filters.network.http_connection_manager",
        "filters.network.http_connection_manager.v3.HttpConnectionManager",
        stat_prefix="llm-d",
        stream_idle_timeout="0s",
        access_log=[
            _build_extension("envoy.access_loggers.file", "access_loggers.file.v3.FileAccessLog", path=access_log_path)
        ],
        route_config={"virtual_hosts": [{"name": "llm-d", "domains": ["*"], "routes": routes}]},
        http_filters=[
            _build_extension(
                _EXT_PROC,
                "filters.http.ext_proc.v3.ExternalProcessor",
                grpc_service={"envoy_grpc": {"cluster_name": "epp"}, "timeout": "10s"},
                processing_mode=processing_mode,
                message_timeout="1000s",
            ),
            _build_extension("envoy.filters.http.router", "filters.http.router.v3.Router", suppress_envoy_headers=True),
        ],
    )
    workers = {
        "name": "workers",
        "type": "ORIGINAL_DST",
        "lb_policy": "CLUSTER_PROVIDED",
        "original_dst_lb_config": {"use_http_header": True, "http_header_name": "x-gateway-destination-endpoint"},
    }
    epp_endpoint = {"endpoint": {"address": _build_address("127.0.0.1", epp_port)}}
    http2 = _build_message(_HTTP_OPTIONS, explicit_http_config={"http2_protocol_options": {}})
    epp = {
        "name": "epp",
        "type": "STATIC",
        "typed_extension_protocol_options": {f"envoy.extensions.{_HTTP_OPTIONS}": http2},
        "load_assignment": {"cluster_name": "epp", "endpoints": [{"lb_endpoints": [epp_endpoint]}]},
    }
    listener = {"address": _build_address("0.0.0.0", port), "filter_chains": [{"filters": [connection_manager]}]}
    clusters = [cluster | {"connect_timeout": "1000s", "circuit_breakers": _LIMITS} for cluster in (workers, epp)]
    return json.dumps({"static_resources": {"listeners": [listener], "clusters": clusters}}, indent=1) + "\n"
