"""Derives the plan of the Slurm job that runs `score_command`: one node, no GPU and no deployment."""

from orchestrator.model import placeholders
from orchestrator.model.plan import MEMORY_OPTIONS, BenchmarkPlan, Plan
from orchestrator.model.records import replace

_INHERITED_DIRECTIVES = ("job-name", "account", "partition", "qos", "time", "exclude", "constraint", "reservation")
_DEFAULT_DIRECTIVES = frozendict({"nodes": "1", "ntasks": "1", "cpus-per-task": "4"})
_DEFAULT_MEMORY = "16G"
_DEPLOYMENT_PLACEHOLDERS = ("host", "ip", "port", "public_port")


def build_scoring_plan(plan: Plan) -> Plan:
    """`plan` must have a `score_point`."""
    point = plan.benchmark.score_point
    assert point is not None
    assert point.step is not None
    user_directives: dict[str, str] = point.params["sbatch"]
    directives = {name: value for name, value in plan.sbatch[0].items() if name in _INHERITED_DIRECTIVES}
    directives |= {"mem": _DEFAULT_MEMORY} if MEMORY_OPTIONS.isdisjoint(user_directives) else {}
    container_options = {name: value for name, value in point.step.srun_options.items() if "container-" in name}
    step = replace(
        point.step,
        nodes=(0,),
        env={name: value for name, value in point.step.env.items() if not _names_deployment(value)},
        srun_options=container_options | {"mem": "0", "whole": ""},
    )
    benchmark = BenchmarkPlan(
        type=plan.benchmark.type,
        node=0,
        points=(replace(point, step=step),),
        stream_output=plan.benchmark.stream_output,
        params=plan.benchmark.params,
        for_launcher=plan.benchmark.for_launcher,
    )
    return replace(
        plan,
        nodes=1,
        gpus_per_node=0,
        sbatch=({**directives, **_DEFAULT_DIRECTIVES, **user_directives},),
        steps=(),
        workers=(),
        serving=None,
        benchmark=benchmark,
        files={},
        port_counts=(0,),
        fixed_ports=(),
        weight_prefetches=(),
        compile_caches=(),
    )


def _names_deployment(text: str) -> bool:
    return any(match[1] in _DEPLOYMENT_PLACEHOLDERS for match in placeholders.PATTERN.finditer(text))
