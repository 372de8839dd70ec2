"""Runs all pending points of one attempt on one deployment."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Any, Self

from orchestrator.loadgen.concurrency_search import ConcurrencySearch
from orchestrator.model.attempt import AttemptSpec, PointProgress
from orchestrator.model.load import LoadSpec
from orchestrator.model.plan import BenchmarkPoint, Plan
from orchestrator.model.results import PointResult
from orchestrator.results.repeats import expand_repeats
from orchestrator.supervisor.benchmark import load_point
from orchestrator.supervisor.benchmark.command_point import run_command_point
from orchestrator.supervisor.benchmark.container_bridge import resolve_dataset_path
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.benchmark.load_generator_client import LoadGeneratorClient
from orchestrator.supervisor.benchmark.observers.base import PointObserver
from orchestrator.supervisor.benchmark.point_deadline import enforce_deadline
from orchestrator.supervisor.benchmark.point_outcomes import list_pending_points
from orchestrator.supervisor.benchmark.prepare_command import run_prepare_command
from orchestrator.supervisor.benchmark.search_point import list_upcoming_loads, run_search_point
from orchestrator.supervisor.common.attempt_error import AttemptError
lazy from orchestrator.supervisor.benchmark.observers.registry import open_observers

# A small point is recorded within this time, before the next starts. A large one overlaps the next point.
_FINALIZE_WAIT_S = 0.15
# Time for a point whose traffic is complete to be saved when the attempt ends.
_FINALIZE_TIMEOUT_S = 60.0
# The load generator sends no message while its step starts and imports libraries from a shared filesystem.
_MIN_GENERATOR_TIMEOUT_S = 60.0


def _list_initial_loads(plan: Plan, points: list[BenchmarkPoint]) -> list[LoadSpec]:
    """Return the loads that are known before any point has run."""
    load_specs, goal = [point.load for point in points if point.load], plan.policy.search
    if goal and load_specs:
        return list_upcoming_loads(load_specs[0], ConcurrencySearch.from_goal(goal))
    return load_specs


def _expand_all_repeats(plan: Plan, load_specs: list[LoadSpec]) -> list[LoadSpec]:
    return [each for load in load_specs for each in expand_repeats(load, plan.policy.repeats)]


def _get_encoding_key(load: LoadSpec) -> object:
    return load.tokenizer, load.trust_remote_code, load.custom_tokenizer, load.chat_template


class BenchmarkRunner:
    """An async context manager. Enter it when bring-up starts, so that prompts are generated while engines load.

    If prompt generation fails or the load generator exits, the block is cancelled and raises AttemptError.
    """

    def __init__(self, context: BenchmarkContext, *, min_generator_timeout_s: float = _MIN_GENERATOR_TIMEOUT_S) -> None:
        self._context = context
        self._points = list_pending_points(context.plan, context.get_final_results())
        self._loads = _list_initial_loads(context.plan, self._points)
        self._generator = LoadGeneratorClient(context, min_generator_timeout_s)
        self._stack = AsyncExitStack()
        self._prepare_task: asyncio.Task[None] | None = None
        self._finalize_tasks: list[asyncio.Task[PointResult]] = []

    async def __aenter__(self) -> Self:
        self._tasks = await self._stack.enter_async_context(self._open_task_group())
        return self

    async def __aexit__(self, *error: Any) -> bool | None:
        return await self._stack.__aexit__(*error)

    def prefetch_prompts(self, attached_spec: AttemptSpec) -> None:
        """Generate the prompts of an attached job until the first warm-up starts. Its plan must be bound."""
        plan, encoding_keys = attached_spec.plan, {_get_encoding_key(load) for load in self._loads}
        if attached_spec.site.cache_dir and attached_spec.site.cache_dir == self._context.spec.site.cache_dir:
            load_specs = _expand_all_repeats(
                plan, _list_initial_loads(plan, list_pending_points(plan, attached_spec.finished_points))
            )
            self._generator.prefetch_prompts(
                resolve_dataset_path(load, plan.benchmark.container, attached_spec.cwd)
                for load in load_specs
                if _get_encoding_key(load) in encoding_keys
            )

    async def run_points(self) -> None:
        """Run and record every pending point. It may be cancelled at any time."""
        context, goal = self._context, self._context.plan.policy.search
        if self._prepare_task and not self._prepare_task.done():
            # With a current point, the watchdog detects a command that hangs.
            context.set_progress(PointProgress(point=self._points[0].name, stage="preparing"))
            async with enforce_deadline(self._points[0], context.plan.policy):
                await self._prepare_task
        async with open_observers(context) as observer:

            async def measure_trial(point: BenchmarkPoint, load: LoadSpec) -> PointResult:
                return await asyncio.shield(await self._run_load_point(observer, point, load))

            try:
                for point in self._points:
                    if point.step:
                        await self._wait_for_finalization(None)
                        await run_command_point(context, point, point.step, observer)
                    elif point.load and goal:
                        await run_search_point(
                            context, point, point.load, goal, prepare=self._prepare_loads, measure=measure_trial
                        )
                    elif point.load:
                        await self._run_load_point(observer, point, point.load)
                        await self._wait_for_finalization(_FINALIZE_WAIT_S)
                    context.set_progress(None)
                await self._wait_for_finalization(None)
            finally:
                await self._wait_for_finalization(_FINALIZE_TIMEOUT_S)

    @asynccontextmanager
    async def _open_task_group(self) -> AsyncIterator[asyncio.TaskGroup]:
        plan = self._context.plan
        try:
            async with asyncio.TaskGroup() as tasks:
                generator_task = None
                if self._loads and plan.serving:
                    generator_task = tasks.create_task(self._generator.run_step(plan.serving, self._loads[0]))
                    self._prepare_loads(self._loads)
                if (step := plan.benchmark.prepare_step) and not all(point.evaluates for point in self._points):
                    self._prepare_task = tasks.create_task(run_prepare_command(self._context, step))
                yield tasks
                if generator_task:
                    generator_task.cancel()
        except BaseExceptionGroup as errors:
            # Unwrap the group, and prefer an AttemptError to the exceptions that it caused.
            raise min(errors.exceptions, key=lambda error: not isinstance(error, AttemptError)) from None
        finally:
            for file in self._context.log_directory.glob(f".*{load_point.PARTIAL_SUFFIX}"):
                file.unlink(missing_ok=True)

    def _prepare_loads(self, load_specs: list[LoadSpec]) -> None:
        self._generator.prepare_loads(_expand_all_repeats(self._context.plan, load_specs))

    async def _run_load_point(
        self, observer: PointObserver, point: BenchmarkPoint, load: LoadSpec
    ) -> asyncio.Task[PointResult]:
        repeats = await load_point.measure_repeats(self._context, self._generator, observer, point, load)
        self._context.set_progress(None)
        self._finalize_tasks.append(
            self._tasks.create_task(load_point.finalize_point(self._context, observer, point, load, repeats))
        )
        return self._finalize_tasks[-1]

    async def _wait_for_finalization(self, timeout_s: float | None) -> None:
        if pending := [task for task in self._finalize_tasks if not task.done()]:
            await asyncio.wait(pending, timeout=timeout_s)
