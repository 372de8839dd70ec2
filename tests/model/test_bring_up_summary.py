from itertools import accumulate

from orchestrator.model.attempt import AttemptStatus, StepStatus
from orchestrator.model.bring_up import CompileCacheStatus, PhaseSpan, WeightPrefetchStatus
from orchestrator.model.bring_up_summary import build_bring_up_view


def build_step(name, worker, node, **seconds_by_phase):
    times = [1000, *(1000 + total for total in accumulate(seconds_by_phase.values()))]
    spans = tuple(PhaseSpan(phase=phase, start=times[i], end=times[i + 1]) for i, phase in enumerate(seconds_by_phase))
    return StepStatus(name=name, role="decode", worker=worker, nodes=(node,), log="", timeline=spans)


def build_view(*steps, **fields):
    report = AttemptStatus(
        slurm_job_id="1", nodes=(), phase="running", started_at=0, updated_at=0, steps=steps, **fields
    )
    return build_bring_up_view(report, 2000)


def test_the_slowest_node_is_the_last_to_load_in_the_last_worker_to_be_ready():
    view = build_view(
        build_step("decode-0", 0, "n1", weights=10, registration=5),
        build_step("decode-0-r1", 0, "n2", weights=10, unknown=100),
        build_step("decode-1", 1, "n3", weights=12, unknown=80, registration=5),
        build_step("decode-1-r1", 1, "n4", weights=90, unknown=20),
    )

    assert (view.slowest_step, view.slowest_nodes) == ("decode-1-r1", ("n4",))
    assert view.advice == ("Weights took 82%. Other decode workers took under half as long: check the storage on n4.",)


def test_advice_follows_the_state_of_the_prefetch_and_the_cache():
    view = build_view(
        build_step("decode-0", 0, "n1", imports=10, weights=40, compile=50),
        weight_prefetches=(WeightPrefetchStatus(node="n1", state="memory_limit"),),
        compile_caches=(CompileCacheStatus(node="n1", key="k", state="off", reason="/tmp is mounted noexec"),),
    )

    compile_advice, weights_advice = view.advice
    assert "noexec" in compile_advice
    assert "does not fit in the host memory" in weights_advice


def test_a_job_that_reused_a_deployment_had_no_bring_up():
    assert build_view(build_step("decode-0", 0, "n1", weights=1), reused=True) is None
