"""Runs the node checks before a deployment's workers start, and saves their stacks if they hang."""

import asyncio
import contextlib
from collections.abc import Sequence

from orchestrator.model.instruments import EXPORTER_ROLE
from orchestrator.model.placeholders import PlaceholderValues
from orchestrator.model.plan import Plan, Step
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.common.clock import get_loop_time
from orchestrator.supervisor.deployment.step_launcher import StepLauncher
from orchestrator.supervisor.deployment.step_manager import StepManager
from orchestrator.supervisor.nodes import node_checks
lazy from orchestrator.supervisor.deployment.gpu_power import verify_required_power

_RETRY_INTERVAL_S = 0.5
_STACK_DUMP_TIMEOUT_S = 5.0


async def check_nodes(
    plan: Plan, binding: PlaceholderValues, launcher: StepLauncher, steps: StepManager, release_timeout_s: float
) -> None:
    """Check the nodes and any required power, then let the workers start.

    Raises AttemptError for a problem that is not waived. Busy GPUs get `release_timeout_s` to become idle.
    """
    # A site's host set-up may repair a node, or wait for an earlier job's GPU memory to drain.
    for step in plan.steps:
        if step.role == "host-setup":
            await steps.wait_until_ready(step.name)
    spec, log_directory, nodes = launcher.spec, str(launcher.log_directory), launcher.nodes[: plan.nodes]
    requirements = [
        node_checks.get_requirements(plan, index, spec.prepared.model_path, launcher.env) for index in range(len(nodes))
    ]
    has_real_gpus = not spec.site.fake_gpus and not plan.rehearsal
    disks, deadline = [binding.scratch, log_directory], get_loop_time() + release_timeout_s
    while True:
        facts = await asyncio.gather(
            *(
                node.call_method(
                    "collect_facts", with_gpus=has_real_gpus and bool(required.gpus), paths=required.paths, disks=disks
                )
                for node, required in zip(nodes, requirements, strict=True)
            )
        )
        problems = node_checks.find_problems(facts, requirements, log_directory)
        blocking = [problem for problem in problems if problem.rule not in plan.policy.waive]
        if not blocking:
            break
        if get_loop_time() >= deadline or any(p.rule != node_checks.BUSY_GPU_RULE for p in blocking):
            raise AttemptError(node_checks.build_check_cause(blocking, binding.hosts))
        await asyncio.sleep(_RETRY_INTERVAL_S)
    for problem in problems:
        steps.status_writer.emit_warning(f"Waived on {nodes[problem.node].name}: {problem.message}", rule=problem.rule)
    has_unchecked_gpus = any(
        required.gpus and node_facts["gpus"] is None and not node_facts["gpu_error"]
        for required, node_facts in zip(requirements, facts, strict=True)
    )
    steps.status_writer.emit_event(
        "nodes_checked", f"The nodes passed their checks{' (GPUs not checked)' if has_unchecked_gpus else ''}"
    )
    if (power := plan.benchmark.instruments.power) and power.required:
        # An exporter's timeout starts once the steps before it, such as its container's creation, are done.
        for name in {name for step in plan.steps if step.role == EXPORTER_ROLE for name in step.after}:
            await steps.wait_until_ready(name)
        await verify_required_power(plan, power, nodes)
    steps.nodes_checked.set()


async def save_stacks(steps: Sequence[Step], launcher: StepLauncher) -> None:
    targets = [(step, launcher.nodes[node]) for step in steps for node in step.nodes]
    dumps = await asyncio.gather(
        *(node.try_call("dump_step_stacks", step=s.name, timeout_s=_STACK_DUMP_TIMEOUT_S) for s, node in targets)
    )
    with contextlib.suppress(OSError):
        (stack_directory := launcher.log_directory / "stacks").mkdir(exist_ok=True)
        for (step, node), dump in zip(targets, dumps, strict=True):
            with (stack_directory / f"{step.name}.txt").open("a") as file:
                file.write(f"==== {node.name}\n{dump or 'no answer'}\n")
