"""Manages an attempt's deployments: reuses or starts one, runs the benchmark on it, and stops it."""

import asyncio
import time
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

from orchestrator.host.task_group import open_task_group
from orchestrator.model.attempt import AttemptSpec
from orchestrator.model.bring_up import CompileCacheStatus
from orchestrator.model.cause import Cause
from orchestrator.model.layout import AttemptDirectory
from orchestrator.model.plan import Plan
from orchestrator.model.records import replace
from orchestrator.model.results import PointResult
from orchestrator.model.secrets import generate_credential
from orchestrator.planner.binding import bind_placeholders
from orchestrator.slurm.containers.sharing import share_containers
from orchestrator.supervisor.attempt.attempt_context import AttemptContext
from orchestrator.supervisor.attempt.container_scope import remove_unused_containers, scope_containers
from orchestrator.supervisor.attempt.log_directory import archive_logs
from orchestrator.supervisor.attempt.offer_queue import OfferQueue
from orchestrator.supervisor.attempt.output_check.check import check_output
from orchestrator.supervisor.attempt.stages import split_into_stages
from orchestrator.supervisor.benchmark.point_outcomes import list_pending_points
from orchestrator.supervisor.common.attempt_error import AttemptError
from orchestrator.supervisor.common.status_writer import StatusWriter
from orchestrator.supervisor.common.waiting import wait_for_first
from orchestrator.supervisor.deployment.cache_reset import DeploymentReuseError, find_reset_obstacle, reset_deployment
from orchestrator.supervisor.deployment.deployment import RunningDeployment
from orchestrator.supervisor.deployment.step_launcher import StepLauncher
from orchestrator.supervisor.nodes.allocation_resources import AllocationResources
lazy from orchestrator.supervisor.benchmark.benchmark_runner import BenchmarkRunner
lazy from orchestrator.supervisor.benchmark.observers.power import sample_serving_power


def _generate_credentials(plan: Plan) -> dict[str, str]:
    kinds = {probe.kind for step in plan.steps for probe in step.ready}
    etcd = {"ETCD_AUTH_USERNAME": "root", "ETCD_AUTH_PASSWORD": generate_credential()} if "etcd" in kinds else {}
    nats = {"NATS_AUTH_TOKEN": generate_credential()} if "nats" in kinds else {}
    # Recent releases of Ray refuse to start without a token, and older ones ignore it.
    needs_ray_token = any(
        step.argv[:2] == ("ray", "start") and "RAY_AUTH_TOKEN" not in step.all_env for step in plan.steps
    )
    return etcd | nats | ({"RAY_AUTH_TOKEN": generate_credential()} if needs_ray_token else {})


def _only_sends_requests(plan: Plan) -> bool:
    """Whether an interrupted point leaves no profiler running, no worker slowed down and no setting changed."""
    benchmark = plan.benchmark
    is_plain_load = all(point.load and not point.load.slow_down for point in benchmark.points)
    return is_plain_load and not benchmark.instruments.profiling


class DeploymentManager:
    def __init__(
        self,
        directory: AttemptDirectory,
        spec: AttemptSpec,
        resources: AllocationResources,
        status_writer: StatusWriter,
        offers: OfferQueue,
        *,
        env: Mapping[str, str],
        log_directory: Path,
        get_final_results: Callable[[], tuple[PointResult, ...]],
    ) -> None:
        self.deployment: RunningDeployment | None = None
        """The running deployment. A healthy one outlives the attempt, until the next job reuses or stops it."""
        self.cleanup_tasks: set[asyncio.Task[None]] = set()
        """Tasks that, once cancelled, stop their own steps while the deployment's steps are being stopped."""
        self.suspect_caches: tuple[CompileCacheStatus, ...] = ()
        """The warm compile caches with which a deployment failed. Later bring-ups of this attempt are cold."""
        self.log_directory = log_directory
        self._directory = directory
        self._spec = spec
        self._resources = resources
        self._status_writer = status_writer
        self._offers = offers
        self._env = env
        self._get_final_results = get_final_results
        self._unchecked_stage: Plan | None = None
        """The stage whose points have run on `deployment`, until its closing output check has passed."""

    def inherit_deployment(self, deployment: RunningDeployment) -> None:
        self.deployment = deployment
        deployment.steps.set_status_writer(self._status_writer)

    async def try_keep_deployment(self, *, has_requests_in_flight: bool) -> bool:
        """After an interruption, wait for the clients to stop. Return False if the deployment cannot be kept."""
        if not (self.deployment and self.deployment.is_healthy and _only_sends_requests(self._spec.plan)):
            return False
        self.deployment.was_interrupted |= has_requests_in_flight and self.deployment.steps.is_serving
        await asyncio.gather(*self.cleanup_tasks, return_exceptions=True)
        return True

    async def run_stages(self) -> None:
        """Run all pending points. Raises AttemptError if a deployment fails, without tearing it down."""
        first_stage, evaluation_stage = split_into_stages(self._spec.plan)
        # An earlier attempt may have lost its nodes after its last point.
        if self._has_pending_work(first_stage) or not self._spec.plan.benchmark.points:
            await self._run_stage(first_stage)
        if evaluation_stage and self._has_pending_work(evaluation_stage):
            if self.deployment:
                await self.tear_down()
                self.begin_restart("Bringing the deployment up with real acceptance, to evaluate it.", "synthetic")
            await self._run_stage(evaluation_stage)
            # Otherwise the next attached job would mistake it for the deployment with synthetic acceptance.
            await self.tear_down()

    async def tear_down(self, cause: Cause | None = None) -> None:
        if self.deployment:
            self._status_writer.update_status(phase="stopping", endpoint=None, waiting_for=())
            self._status_writer.begin_span("teardown", time.time())
            self._status_writer.emit_event("teardown", f"Stopping all steps. {cause.cause if cause else ''}".strip())
            await self.deployment.stop(cause)
            self.deployment = self._unchecked_stage = None
            self._status_writer.end_span()

    def begin_restart(self, message: str, archive_name: str | None, **data: Any) -> None:
        """Record that a new bring-up begins. With `archive_name`, the old logs move to `earlier/<archive_name>`."""
        if archive_name:
            archive_logs(self.log_directory, self._status_writer, self._directory.path / "earlier" / archive_name)
        self._status_writer.emit_event("restart", message, **data)
        self._status_writer.update_status(phase="starting")
        self._status_writer.begin_span("bring-up", time.time())

    def get_pending_point_names(self, plan: Plan) -> set[str]:
        return {point.name for point in list_pending_points(plan, self._get_final_results())}

    def _has_pending_work(self, stage: Plan) -> bool:
        """A suspension may interrupt the output check that follows the last point."""
        return bool(self.get_pending_point_names(stage)) or stage == self._unchecked_stage

    async def _run_stage(self, plan: Plan) -> None:
        benchmark_task = None
        if self.deployment and self.deployment.is_healthy and not self.deployment.steps.is_serving:
            self._status_writer.emit_event("reused", "Took over a deployment that is still coming up")
        elif self.deployment:
            try:
                benchmark_task = await self._reuse_deployment(plan, self.deployment)
            except DeploymentReuseError as error:
                await self._discard_deployment(self.deployment, str(error))
        deployment = self.deployment or await self._bring_up(plan)
        benchmark_task = benchmark_task or self._start_benchmark(plan, deployment, reset_done=None)
        try:
            await wait_for_first(benchmark_task, deployment.failure)
        finally:
            benchmark_task.cancel()
        if deployment.failure.done():
            raise AttemptError(deployment.failure.result())
        benchmark_task.result()

    def _start_benchmark(
        self, plan: Plan, deployment: RunningDeployment, reset_done: asyncio.Event | None
    ) -> asyncio.Task[None]:
        """Start the benchmark task.

        It waits for `reset_done` on a reused deployment, and for readiness on a new one.
        """
        benchmark_task = asyncio.create_task(self._run_benchmark(plan, deployment, reset_done))
        self.cleanup_tasks.add(benchmark_task)
        return benchmark_task

    def _require_reusable(self, deployment: RunningDeployment) -> None:
        ports = zip(self._spec.plan.port_counts, deployment.plan.port_counts, strict=True)
        if deployment.failure.done():
            raise DeploymentReuseError(deployment.failure.result().cause.rstrip("."))
        if any(needed > claimed for needed, claimed in ports):
            raise DeploymentReuseError("this job needs more ports")
        if obstacle := find_reset_obstacle(deployment.plan):
            raise DeploymentReuseError(obstacle)

    async def _reset_for_reuse(self, deployment: RunningDeployment) -> None:
        """Raise DeploymentReuseError if the reset fails, or if the deployment does: it would then never drain."""
        try:
            async with open_task_group() as group:
                reset_task = group.create_task(reset_deployment(deployment))
                await wait_for_first(reset_task, deployment.failure)
                reset_task.cancel()
        except DeploymentReuseError:
            self._require_reusable(deployment)
            raise
        self._require_reusable(deployment)

    async def _reuse_deployment(self, plan: Plan, deployment: RunningDeployment) -> asyncio.Task[None]:
        """Reset `deployment` and return the benchmark task on it, or raise DeploymentReuseError."""
        self._require_reusable(deployment)
        # The load generator starts and builds its prompts while the deployment is drained and flushed.
        reset_done = asyncio.Event()
        benchmark_task = self._start_benchmark(plan, deployment, reset_done)
        try:
            await self._reset_for_reuse(deployment)
        except BaseException as error:
            benchmark_task.cancel()
            if isinstance(error, DeploymentReuseError):
                await asyncio.gather(benchmark_task, return_exceptions=True)
            raise
        self._status_writer.update_status(reused=deployment.launcher.spec is not self._spec)
        self._status_writer.emit_event("reused", "Took over the running deployment: drained, verified and clean")
        reset_done.set()
        return benchmark_task

    async def _discard_deployment(self, deployment: RunningDeployment, reason: str) -> None:
        await self.tear_down()
        # After a suspension, an attempt reuses its own deployment, whose logs are in this directory.
        is_own = deployment.launcher.log_directory == self.log_directory
        archive_name = f"reuse-{int(deployment.started_at)}" if is_own else None
        self.begin_restart(f"Restarting the deployment for this job: {reason}", archive_name)

    async def _bring_up(self, unbound_plan: Plan) -> RunningDeployment:
        resources, spec = self._resources, self._spec
        await resources.start_agents(spec, self._env, self.log_directory)
        binding, container_tag = await resources.claim_resources(spec, self.log_directory, self._status_writer)
        plan = bind_placeholders(scope_containers(share_containers(unbound_plan), spec), binding)
        await remove_unused_containers(resources.nodes, plan, spec, container_tag)
        launcher = StepLauncher(
            allocation=resources.allocation,
            nodes=resources.nodes,
            spec=spec,
            env=self._env,
            secrets=_generate_credentials(plan),
            log_directory=self.log_directory,
            container_tag=container_tag,
        )
        self._status_writer.steps.clear()
        self.deployment = RunningDeployment(plan, binding, launcher, self._status_writer)
        self.deployment.start(resources.release_timeout_s, self.suspect_caches)
        return self.deployment

    async def _run_benchmark(
        self, unbound_plan: Plan, deployment: RunningDeployment, reset_done: asyncio.Event | None
    ) -> None:
        plan = bind_placeholders(unbound_plan, replace(deployment.binding, logs=str(self.log_directory)))
        context = AttemptContext(
            spec=self._spec,
            plan=deployment.plan if deployment.launcher.spec is self._spec else plan,
            log_directory=self.log_directory,
            hosts=deployment.binding.hosts,
            is_reused=reset_done is not None,
            get_final_results=self._get_final_results,
            deployment=deployment,
            launcher=replace(deployment.launcher, spec=self._spec, env=self._env, log_directory=self.log_directory),
            status_writer=self._status_writer,
        )
        if not plan.benchmark.points:
            await self._wait_until_ready(context, reset_done)
            self._status_writer.begin_span("serving", time.time())
            async with sample_serving_power(context):
                await deployment.wait_for_terminal_steps()
            return
        async with BenchmarkRunner(context) as runner:

            def prefetch_prompts(offered: AttemptSpec) -> None:
                if offered.fingerprint and offered.fingerprint == self._spec.fingerprint:
                    runner.prefetch_prompts(replace(offered, plan=bind_placeholders(offered.plan, deployment.binding)))

            prefetch_task = deployment.spawn_watcher(self._offers.preview_pending(prefetch_prompts))
            try:
                await self._wait_until_ready(context, reset_done)
            finally:
                prefetch_task.cancel()
            self._unchecked_stage = unbound_plan
            watchdog = deployment.spawn_watcher(context.watch_for_stall())
            try:
                await runner.run_points()
            finally:
                watchdog.cancel()
            await check_output(context, "after")
            self._unchecked_stage = None

    async def _wait_until_ready(self, context: AttemptContext, reset_done: asyncio.Event | None) -> None:
        deployment = context.deployment
        if reset_done:
            await reset_done.wait()
        else:
            await deployment.wait_until_ready()
            self._resources.bring_up_s = time.time() - deployment.started_at
        await check_output(context, "before")
        await deployment.steps.compile_caches.publish_snapshots(self._status_writer)
        serving = deployment.plan.serving
        self._status_writer.end_span()
        self._status_writer.update_status(phase="running", endpoint=serving.url if serving else None)
        self._status_writer.emit_event("ready", f"The deployment is ready{f' at {serving.url}' if serving else ''}")
