import pytest

from orchestrator.model.bring_up import CompileCacheStatus
from orchestrator.model.cause import Cause
from orchestrator.supervisor.deployment.cold_retry import list_suspect_caches

WARM, COLD = (CompileCacheStatus(node="n1", key="k", state=state) for state in ("warm", "cold"))


@pytest.mark.parametrize(
    ("fields", "is_retried"),
    [
        ({"code": "fatal_log", "role": "decode"}, True),
        ({"code": "wrong_output"}, True),
        ({"code": "step_exited", "role": "agg", "rule": "gpu-oom-capture", "shared": "recipe"}, True),
        ({"code": "step_exited", "role": "agg", "rule": "bad-argument", "shared": "recipe"}, False),
        ({"code": "step_exited", "role": "agg", "suspect_nodes": ("n1",)}, False),
        ({"code": "step_exited", "role": "frontend"}, False),
        ({"code": "time_limit"}, False),
    ],
)
def test_only_a_failure_that_a_cache_can_cause_is_retried_cold(fields, is_retried):
    assert list_suspect_caches(Cause(cause="", **fields), [WARM, COLD]) == ((WARM,) if is_retried else ())
