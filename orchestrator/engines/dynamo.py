"""Which Dynamo a job runs, and how its releases differ."""

import re
from functools import lru_cache
from typing import Any

from msgspec import Struct
lazy from packaging.version import Version

from orchestrator.config.frontend import FRONTEND_TYPES
from orchestrator.engines.specs import InspectionSpec, MetricNames, select_metrics
from orchestrator.model.plan import DynamoInstallSpec
from orchestrator.model.records import replace
from orchestrator.model.versions import parse_release
lazy from orchestrator.config.recipe import Recipe

DYNAMO_INSPECTION = InspectionSpec(package="dynamo", distribution="ai-dynamo", recorded_distributions=("ai-dynamo.*",))
_GENERATE_LABEL = 'dynamo_endpoint="generate"'
_SERVING_LABELS = f"{_GENERATE_LABEL}|model_name="
# Dynamo's worker exports these beside its engine's series.
DYNAMO_WORKER_METRICS = MetricNames(
    requests=select_metrics("dynamo_component_requests_total", label_pattern=_SERVING_LABELS),
    in_flight=select_metrics("dynamo_component_inflight_requests", label_pattern=_SERVING_LABELS),
    progress=select_metrics("dynamo_component_response_bytes_total", label_pattern=_GENERATE_LABEL),
)
# Finds, in a model card, the id that all processes of one SGLang gateway share.
GATEWAY_ENGINE_ID_PATTERN = rb'"dynamo\.sglang\.gateway_engine":\s*("[^"]*")'

# For a recipe that names no source. The first is srt-slurm's, whose mocker lacks most of the mocker's settings.
_DEFAULT_RELEASE = "0.8.0"
_MOCKER_RELEASE = "1.4.2"


class DynamoCapabilities(Struct, frozen=True, kw_only=True):
    has_role_flag: bool
    """The mocker and vLLM take `--disaggregation-mode`. Before, the mocker had a flag for each role."""
    has_mocker_engine_type: bool
    """The mocker takes `--engine-type`."""
    has_mocker_model_name: bool
    """The mocker can be given a name. Before, the frontend tried to download a model of that name."""
    has_zmq_events: bool
    """DYN_EVENT_PLANE=zmq does away with NATS."""
    needs_nats: bool
    """Events travel over NATS unless told otherwise."""
    min_nats_version: tuple[int, int]
    """With an older nats-server, JetStream is reported as not available."""
    has_vllm_flush_route: bool
    """A vLLM worker answers `POST /engine/flush_cache`."""
    has_sglang_rl_route: bool
    """With DYN_SGL_ENABLE_RL, an SGLang worker answers `POST /engine/call_tokenizer_manager`."""
    has_sglang_engine_routes: bool
    """An SGLang worker serves the methods that DYN_SGLANG_ENGINE_ROUTES names."""
    has_trtllm_metrics_flag: bool
    """A TRT-LLM worker takes `--publish-metrics`."""
    has_vllm_device_ids: bool
    """The vLLM of this release's `vllm-runtime` image takes `--device-ids`."""
    has_sglang_gateway: bool
    """An SGLang worker may register one instance for each tokenizer worker. The registry confirms it."""
    has_sidecars: bool
    """The wheel has `dynamo.<engine>.sidecar`."""
    has_sglang_rust_protocol: bool
    """SGLang's sidecar calls SGLang's Rust server. Before, it called the gRPC listener of the Python server."""
    has_trtllm_sidecar_name: bool
    """TRT-LLM's sidecar registers its server's model name. Before, it registered its own `--model-path`."""
    has_response_stream_address: bool
    """DYN_TCP_RESPONSE_STREAM_HOST takes an address. Before, only an interface's name, whose last address
    was used even if it was a link-local IPv6 one."""
    has_kvbm: bool
    """It has the KV block manager."""


_OLDEST_CAPABILITIES = DynamoCapabilities(
    has_role_flag=False,
    has_mocker_engine_type=False,
    has_mocker_model_name=False,
    has_zmq_events=False,
    needs_nats=True,
    min_nats_version=(2, 10),
    has_vllm_flush_route=False,
    has_sglang_rl_route=False,
    has_sglang_engine_routes=False,
    has_trtllm_metrics_flag=False,
    has_vllm_device_ids=False,
    has_sglang_gateway=False,
    has_sidecars=False,
    has_sglang_rust_protocol=False,
    has_trtllm_sidecar_name=False,
    has_response_stream_address=False,
    has_kvbm=True,
)
# What each release changed, oldest first.
CAPABILITY_CHANGES: dict[str, dict[str, Any]] = {
    "1.0": {"has_role_flag": True},
    "1.1": {"has_mocker_engine_type": True, "has_zmq_events": True, "has_sglang_rl_route": True},
    "1.2": {"min_nats_version": (2, 9)},
    "1.3": {"needs_nats": False, "has_vllm_flush_route": True},
    "1.4": {"has_mocker_model_name": True, "has_vllm_device_ids": True},
    "1.5": {"has_sglang_rl_route": False, "has_sglang_engine_routes": True, "has_sidecars": True},
    "1.6": {"has_trtllm_metrics_flag": True, "has_sglang_gateway": True, "has_response_stream_address": True},
    "1.7": {"has_sglang_rust_protocol": True, "has_trtllm_sidecar_name": True},
    "1.8": {"has_kvbm": False},
}
# A commit, or an image's own Dynamo, is assumed to be recent, except for features that have a safe fallback.
_UNKNOWN_VERSION_OVERRIDES: dict[str, Any] = {
    "has_mocker_model_name": False,
    "has_vllm_flush_route": False,
    "has_trtllm_sidecar_name": False,
    "has_response_stream_address": False,
    "has_kvbm": True,
}
# A nightly may have been built before any of its release's changes. These are assumed all the same: the
# registry confirms the first, and srt-slurm's recipes rely on the others.
_ASSUMED_IN_NIGHTLIES = ("has_sglang_gateway", "has_trtllm_metrics_flag", "has_sidecars", "has_sglang_rust_protocol")

_NIGHTLY_PATTERN = r"v?\d+\.\d+\.0\.dev"
# As a registry's reference, or as the name of a squash file that was imported from one.
_RUNTIME_IMAGE_PATTERN = r"(?:sglang|vllm|tensorrtllm)-runtime[:+_-]v?(\d+\.\d+\.\d+)([^/@]*dev)?[^/]*$"


@lru_cache
def get_dynamo_capabilities(version: str | None) -> DynamoCapabilities:
    """`version` is unknown if it is None or does not start with a major and a minor number."""
    release = parse_release(version) if version else None
    values: dict[str, Any] = {}
    if release is None or len(release.release) < 2:
        for changes in CAPABILITY_CHANGES.values():
            values |= changes
        return replace(_OLDEST_CAPABILITIES, **values | _UNKNOWN_VERSION_OVERRIDES)
    is_nightly = re.match(_NIGHTLY_PATTERN, version or "") is not None
    for first_release, changes in CAPABILITY_CHANGES.items():
        if is_nightly and release == Version(first_release):
            values |= {name: changes[name] for name in _ASSUMED_IN_NIGHTLIES if name in changes}
        elif release >= Version(first_release):
            values |= changes
    return replace(_OLDEST_CAPABILITIES, **values)


def find_dynamo_source(recipe: Recipe) -> DynamoInstallSpec | None:
    """Return the Dynamo to install in the recipe's images, or None."""
    dynamo, source = recipe.dynamo, recipe.dynamo.source
    if not FRONTEND_TYPES[recipe.frontend.type].runs_dynamo or not dynamo.install:
        return None
    if dynamo.top_of_tree:
        return DynamoInstallSpec(kind="top_of_tree")
    if source and source.rev:
        return DynamoInstallSpec(kind="rev", value=source.sha or source.rev, git=source.git, patches=source.patches)
    if source and source.wheel:
        return DynamoInstallSpec(kind="wheel", value=source.wheel)
    default = _MOCKER_RELEASE if recipe.engine and recipe.engine.type == "mocker" else _DEFAULT_RELEASE
    return DynamoInstallSpec(kind="pypi", value=(source and source.pypi) or default)


def parse_runtime_version(image_reference: str) -> str | None:
    """Return the release in the tag of a Dynamo runtime image. A development build counts as a nightly."""
    match = re.search(_RUNTIME_IMAGE_PATTERN, image_reference)
    return match[1] + (".dev" if match[2] else "") if match else None


def find_dynamo_version(recipe: Recipe, image_reference: str, *, has_setup_script: bool) -> str | None:
    """Return the release in the recipe's containers, if the recipe or the image's tag gives it."""
    source = find_dynamo_source(recipe)
    if source and source.kind in ("pypi", "wheel"):
        return source.value
    declared = recipe.identity.frameworks.get("dynamo") if recipe.identity else None
    # A setup script may install another release.
    return declared or (None if source or has_setup_script else parse_runtime_version(image_reference))
