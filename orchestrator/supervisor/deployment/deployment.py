"""One deployment of a plan's serving steps, from its start to its teardown."""

import asyncio
import time
from collections.abc import Coroutine, Sequence
from typing import Any

from orchestrator.model.bring_up import CompileCacheStatus
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode, get_cause_properties
from orchestrator.model.load import ChatFrame
from orchestrator.model.placeholders import PlaceholderValues
from orchestrator.model.plan import WORKER_ROLES, Plan, Step, WorkerPlan
from orchestrator.model.records import replace
from orchestrator.supervisor.common.attempt_error import AttemptError, convert_to_cause
from orchestrator.supervisor.common.status_writer import StatusWriter
from orchestrator.supervisor.common.waiting import poll_until
from orchestrator.supervisor.deployment.bring_up_monitor import BringUpMonitor
from orchestrator.supervisor.deployment.command_watchdog import watch_commands
from orchestrator.supervisor.deployment.etcd_client import EtcdClient
from orchestrator.supervisor.deployment.health_monitor import HealthMonitor
from orchestrator.supervisor.deployment.http_client_pool import HttpClientPool
from orchestrator.supervisor.deployment.log_watcher import LogWatcher
from orchestrator.supervisor.deployment.metrics_scraper import MetricsScraper
from orchestrator.supervisor.deployment.node_diagnostics import check_nodes, save_stacks
from orchestrator.supervisor.deployment.readiness_checker import ReadinessChecker
from orchestrator.supervisor.deployment.registration_watcher import RegistrationWatcher, get_counted_role
from orchestrator.supervisor.deployment.step_launcher import StepLauncher
from orchestrator.supervisor.deployment.step_manager import StepManager

_RESTART_POLL_INTERVAL_S = 0.25
# A worker that is terminated deregisters from etcd first. Its exit status follows, and is the better cause.
_EXIT_GRACE_S = 0.4
_PING_TIMEOUT_S = 5.0


class RunningDeployment:
    """Owns the tasks that run and monitor the steps, possibly for several attempts.

    `failure` gets the first cause.
    """

    def __init__(
        self, plan: Plan, binding: PlaceholderValues, launcher: StepLauncher, status_writer: StatusWriter
    ) -> None:
        self.plan = plan
        self.started_at = time.time()
        self.binding = binding
        self.launcher = launcher
        self.failure: asyncio.Future[Cause] = asyncio.get_running_loop().create_future()
        self.clients = HttpClientPool()
        self.steps = StepManager(plan, launcher, self.clients, status_writer)
        self.metrics = MetricsScraper(self.clients, plan)
        self.readiness = (
            ReadinessChecker(self.clients, self.metrics, plan, plan.serving, launcher.env) if plan.serving else None
        )
        self.was_interrupted = False
        """Whether a job was interrupted with requests in flight."""
        self.chat_frames: dict[bytes, ChatFrame] = {}
        self._log_watcher = LogWatcher(plan, self.steps, launcher.spec.site.rule_dirs)
        self.health = HealthMonitor(launcher.nodes, self.steps, self._log_watcher, self.clients, plan.policy)
        self._registrations: RegistrationWatcher | None = None
        if plan.serving and plan.serving.etcd_url:
            etcd = EtcdClient(self.clients, plan.serving.etcd_url, {**launcher.env, **launcher.secrets})
            self._registrations = RegistrationWatcher(etcd, self.clients, plan)
        self._bring_up = BringUpMonitor(plan, self.steps, self.health, self.readiness, self._registrations)
        self._tasks: list[asyncio.Task[None]] = []
        self._step_tasks: dict[str, asyncio.Task[None]] = {}
        self._stop_task: asyncio.Task[None] | None = None

    def start(self, release_timeout_s: float, suspect_caches: tuple[CompileCacheStatus, ...]) -> None:
        """Start the steps and their monitors. `release_timeout_s` is how long the GPUs may take to become idle.

        With `suspect_caches`, the warm compile caches of a failed deployment, this one starts with empty ones.
        """
        self._bring_up.prefetcher.start()
        for name, text in self.plan.files.items():
            (self.launcher.log_directory / name).write_text(text)
        worker_step_names = {name for worker in self.plan.workers for name in worker.steps}
        for step in self.plan.steps:
            if step.name not in worker_step_names and step.lifetime != "teardown":
                self._step_tasks[step.name] = self.spawn_watcher(self.steps.supervise_step(step))
        for worker in self.plan.workers:
            self.spawn_watcher(self.steps.supervise_worker(worker, self._deregister_worker))
        for watcher in (
            check_nodes(self.plan, self.binding, self.launcher, self.steps, release_timeout_s),
            self.steps.compile_caches.restore_snapshots(self.binding.scratch, self.steps.status_writer, suspect_caches),
            self._log_watcher.watch_logs(),
            self.health.watch_nodes(),
        ):
            self.spawn_watcher(watcher)
        for step in self.plan.steps:
            if step.url and step.critical:
                self.spawn_watcher(self.health.watch_server(step))
        self.spawn_watcher(self._watch_restarts())
        self.spawn_watcher(watch_commands(self.steps, self.health, self.metrics, self.plan.policy.silence_s))
        if self._registrations:
            self.spawn_watcher(self._watch_registrations(self._registrations))

    async def wait_until_ready(self) -> None:
        """Wait for readiness after the start or after a worker's restart. Raises AttemptError on a timeout."""
        watchdog = self.spawn_watcher(self._bring_up.watch_progress())
        try:
            await self._bring_up.wait_until_ready()
        finally:
            watchdog.cancel()
        for step in self.steps.list_running():
            self.steps.mark_ready(step.name)
        # `verify_health` requires a response from each server that has responded here.
        await asyncio.gather(
            *(self.health.ping_server(step, _PING_TIMEOUT_S) for step in self.steps.list_running() if step.url)
        )
        self.steps.is_serving = True
        # A point that began after the worker's exit has still run without it.
        self.steps.disturbances += [
            (time.time(), f"{name} restarted") for name in sorted(self.steps.restarting_workers)
        ]
        self.steps.restarting_workers.clear()
        self.steps.status_writer.update_status(waiting_for=())

    async def restart_frontends(self) -> None:
        """Replace each frontend's process, and wait until the deployment serves through the new ones."""
        frontends = [step for step in self.plan.steps if step.role == "frontend" and step.lifetime == "service"]
        tasks = [self._step_tasks[step.name] for step in frontends]
        for task in tasks:
            task.cancel()
        await asyncio.gather(*tasks, return_exceptions=True)
        # Until it is ready again, an interruption finds a deployment that is still coming up.
        self.steps.is_serving = False
        await asyncio.shield(self.spawn_watcher(self._replace_steps(frontends)))
        await self.wait_until_ready()

    async def _replace_steps(self, steps: Sequence[Step]) -> None:
        await self.steps.retire_steps(steps)
        if self.readiness:
            self.readiness.verified_urls.clear()
        for step in steps:
            self._step_tasks[step.name] = self.spawn_watcher(self.steps.supervise_step(step))

    async def wait_for_terminal_steps(self) -> None:
        """Return when the terminal steps have exited. Without terminal steps, wait until cancelled."""
        tasks = [self._step_tasks[step.name] for step in self.plan.steps if step.lifetime == "terminal"]
        await asyncio.wait(tasks or [asyncio.get_running_loop().create_future()])

    async def verify_health(self, since: float) -> tuple[str, ...]:
        """Wait until every server has responded, and return the disturbances after the Unix time `since`.

        Raises AttemptError if that takes longer than `stall_s` plus `frozen_s`, not counting a worker's
        restart.
        """

        async def has_recovered() -> bool:
            return not self.steps.restarting_workers

        await poll_until(has_recovered)
        steps = [s for s in self.steps.by_name.values() if s.critical and self.health.has_responded(s)]

        async def are_all_responsive() -> bool:
            responses = await asyncio.gather(*(self.health.ping_server(step, _PING_TIMEOUT_S) for step in steps))
            is_any_stopped = any(step.critical and self.health.is_stopped(step) for step in self.steps.list_running())
            return (all(responses) and not is_any_stopped) or bool(self.steps.restarting_workers)

        timeout_s = self.plan.policy.stall_s + self.plan.policy.frozen_s
        try:
            async with asyncio.timeout(timeout_s):
                await poll_until(are_all_responsive)
                if not (self.steps.down_workers or self.steps.restarting_workers):
                    await self._bring_up.wait_for_registrations()
        except TimeoutError:
            message = f"The servers did not all answer, or were not all registered, within {timeout_s:g} s."
            advice = "Read the workers' logs and their stacks in stacks/. policy.stall_s sets the limit."
            raise AttemptError(Cause(code=CauseCode.STALLED, cause=message, advice=advice)) from None
        if self.steps.restarting_workers:
            return await self.verify_health(since)
        disturbances = [message for at, message in self.steps.disturbances if at >= since]
        disturbances += await self.health.describe_stops(since)
        return tuple(dict.fromkeys([*disturbances, *(f"{name} left" for name in sorted(self.steps.down_workers))]))

    @property
    def is_healthy(self) -> bool:
        """Whether the deployment is starting or serving, and has neither failed nor been stopped."""
        return not self.failure.done() and self._stop_task is None

    async def stop(self, cause: Cause | None) -> None:
        """Stop the deployment, even if the caller is cancelled. A second call waits for the same teardown."""
        self._stop_task = self._stop_task or asyncio.create_task(self._stop_all(cause))
        await asyncio.shield(self._stop_task)

    def spawn_watcher(self, coroutine: Coroutine[Any, Any, None]) -> asyncio.Task[None]:
        """Run `coroutine` until `stop`. An exception from it becomes the deployment's `failure`."""

        def record_failure(task: asyncio.Task[None]) -> None:
            if not task.cancelled() and (error := task.exception()) and not self.failure.done():
                self.failure.set_result(convert_to_cause(error))

        task = asyncio.create_task(coroutine)
        task.add_done_callback(record_failure)
        self._tasks.append(task)
        return task

    async def _stop_all(self, cause: Cause | None) -> None:
        for task in self._tasks:
            task.cancel()
        await asyncio.gather(*self._tasks, return_exceptions=True)
        if cause and (properties := get_cause_properties(cause.code)).is_step_frozen:
            await save_stacks([s for s in self.steps.list_running() if s.name == cause.step], self.launcher)
        elif cause and properties.is_point_hung:
            # The step with requests in flight may only be waiting for another, so all workers are dumped.
            await save_stacks([s for s in self.steps.list_running() if s.role in WORKER_ROLES], self.launcher)
        await asyncio.gather(self.steps.stop_all(), self._bring_up.prefetcher.stop())
        # A failure can leave a container half unpacked, or a JIT cache's lock file in it.
        if self.failure.done() or not self.steps.is_serving or (cause and cause.code != CauseCode.SUSPENDED):
            for node in self.launcher.nodes:
                node.containers.clear()
        await self.steps.run_teardown_steps()
        await self.clients.close()

    async def _watch_restarts(self) -> None:
        """Apply the bring-up timeouts to a restarted worker, since the stall watchdog pauses during a restart."""
        while True:
            await asyncio.sleep(_RESTART_POLL_INTERVAL_S)
            if self.steps.is_serving and self.steps.restarting_workers:
                await self.wait_until_ready()

    async def _watch_registrations(self, registrations: RegistrationWatcher) -> None:
        for step in self.plan.steps:
            if any(probe.kind == "etcd" for probe in step.ready):
                await self.steps.wait_until_ready(step.name)

        def on_deregistered(role: str, worker: WorkerPlan | None) -> None:
            self.spawn_watcher(self._handle_deregistration(role, worker))

        self.spawn_watcher(registrations.watch_registrations(on_deregistered))
        while True:
            await registrations.wait_for_change()
            for worker in registrations.list_registered_workers():
                for name in worker.steps:
                    self.steps.mark_ready(name, "registered")

    async def _deregister_worker(self, worker: WorkerPlan) -> None:
        if self._registrations:
            await self._registrations.deregister_worker(worker)

    async def _handle_deregistration(self, role: str, worker: WorkerPlan | None) -> None:
        deregistered_at = time.time()
        await asyncio.sleep(_EXIT_GRACE_S)
        suspects = [worker] if worker else [w for w in self.plan.workers if get_counted_role(w) == role]
        if any(w.name in self.steps.down_workers | self.steps.restarting_workers for w in suspects):
            return
        for step in self.steps.list_running():
            if step.critical and self.health.is_stopped(step):
                raise self.health.report_stopped_step(step)
        if worker is None:
            cause = Cause(code=CauseCode.WORKER_LEFT, cause=f"A {role} worker has left etcd.", role=role)
        else:
            self.steps.update_status(worker.steps[0], state="failed")
            cause = self.steps.build_cause(
                worker.steps[0], CauseCode.WORKER_LEFT, "has left etcd: it is stopping, or lost its lease"
            )
        raise AttemptError(replace(cause, time=deregistered_at))
