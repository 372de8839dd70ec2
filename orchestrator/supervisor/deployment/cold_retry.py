"""Decides whether a failure may be due to a warm compile cache."""

from collections.abc import Sequence

from orchestrator.model.bring_up import CompileCacheStatus
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode, get_cause_properties
from orchestrator.model.plan import WORKER_ROLES

# A compilation raises the peak from which vLLM sizes its KV cache, so a warm start can leave less memory free.
_GPU_MEMORY_RULE_PREFIX = "gpu-oom"
_DEPLOYMENT_CODES = (CauseCode.NOT_READY, CauseCode.STALLED, CauseCode.WRONG_OUTPUT)


def list_suspect_caches(cause: Cause, caches: Sequence[CompileCacheStatus]) -> tuple[CompileCacheStatus, ...]:
    """Return the warm `caches`, unless `cause` lies outside the engines or is known to be the recipe's fault."""
    properties = get_cause_properties(cause.code)
    is_worker_failure = properties.is_step_crash or properties.is_silent or cause.code in _DEPLOYMENT_CODES
    is_in_engine = cause.role in WORKER_ROLES or (cause.role is None and cause.code in _DEPLOYMENT_CODES)
    is_explained = cause.shared in ("recipe", "model") and not (cause.rule or "").startswith(_GPU_MEMORY_RULE_PREFIX)
    if not (is_worker_failure and is_in_engine) or is_explained or cause.suspect_nodes:
        return ()
    return tuple(cache for cache in caches if cache.state == "warm")
