"""The supervisor's client of the load generator, which runs as a step on the benchmark's node."""

import asyncio
from collections.abc import Awaitable, Callable, Iterable
from pathlib import Path

import msgspec

from orchestrator.loadgen import messages
from orchestrator.loadgen.analysis.pass_summary import PassSummary
from orchestrator.model.attempt import PointProgress
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.codec import encode_json
from orchestrator.model.load import ChatFrame, LoadSpec
from orchestrator.model.plan import ServingPlan, Step
from orchestrator.model.records import replace
from orchestrator.supervisor.benchmark.container_bridge import BENCHMARK_LOG, get_chat_frame, resolve_dataset_path
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.common.attempt_error import AttemptError

_decode_event = msgspec.json.Decoder(messages.GeneratorEvent).decode
_POLL_INTERVAL_S = 0.5
_MAX_QUOTED_BYTES = 200


class LoadGeneratorClient:
    """`run_step` runs the step. The other methods wait for it, and are cancelled with it when it fails.

    They raise AttemptError if the step sends no message for `policy.stall_s`, or `min_timeout_s` if longer.
    """

    def __init__(self, context: BenchmarkContext, min_timeout_s: float) -> None:
        self._context = context
        self._min_timeout_s = min_timeout_s
        self._commands: asyncio.Queue[messages.GeneratorCommand] = asyncio.Queue()
        self._warm_up_events: asyncio.Queue[messages.WarmUpEndedEvent] = asyncio.Queue()
        self._traffic_ended_events: asyncio.Queue[messages.TrafficEndedEvent] = asyncio.Queue()
        self._summaries: dict[str, asyncio.Future[PassSummary]] = {}
        self._progress: PointProgress | None = None
        self._message_count = 0
        self._unparsed_line = b""
        self._is_externally_timed = False
        """Another timeout applies: the chat encoding's, or the stall check of requests in flight."""

    def prepare_loads(self, loads: Iterable[LoadSpec]) -> None:
        for load in loads:
            self._commands.put_nowait(messages.PrepareCommand(load))

    def prefetch_prompts(self, loads: Iterable[LoadSpec]) -> None:
        """Queue the `loads` of a later job. Their paths must already be host paths."""
        for load in loads:
            self._commands.put_nowait(messages.PrefetchCommand(load))

    async def warm_up(self, point: str, load: LoadSpec) -> float:
        """Run the trial request and the warm-up pass, and return their Unix start time."""
        plan = self._context.plan
        has_stateful_router = bool(plan.serving and plan.serving.router_keeps_state)
        command = messages.WarmUpCommand(
            load, has_stateful_router or any(worker.flush_urls != () for worker in plan.workers)
        )
        self._start_stage(PointProgress(point=point, stage="preparing"), "warm-up", command)
        return (await self._wait_for_event(self._warm_up_events.get(), "the warm-up")).started_at

    async def measure_load(
        self, point: str, load: LoadSpec, partial_path: Path
    ) -> tuple[messages.TrafficEndedEvent, Callable[[], Awaitable[PassSummary]]]:
        """Return when the traffic ends, with a function that awaits the summary, which may take seconds."""
        summary = self._summaries[str(partial_path)] = asyncio.get_running_loop().create_future()
        self._start_stage(
            PointProgress(point=point, stage="measuring"), "measuring", messages.MeasureCommand(load, str(partial_path))
        )
        window = await self._wait_for_event(self._traffic_ended_events.get(), "the measurement")
        self._context.report_traffic(in_flight=0, received=0)
        return window, lambda: self._wait_for_event(asyncio.shield(summary), "the summary")

    async def _wait_for_event[T](self, event: Awaitable[T], operation: str) -> T:
        """Await `event`. The timeout is counted in polls, so that time in job suspension is excluded."""
        timeout_s = max(self._context.plan.policy.stall_s, self._min_timeout_s)
        future, silent_s = asyncio.ensure_future(event), 0.0
        try:
            while silent_s < timeout_s:
                message_count = self._message_count
                await asyncio.wait([future], timeout=_POLL_INTERVAL_S)
                if future.done():
                    return future.result()
                is_alive = self._is_externally_timed or self._message_count != message_count
                silent_s = 0.0 if is_alive else silent_s + _POLL_INTERVAL_S
        finally:
            future.cancel()
        raise AttemptError(self._describe_timeout(operation, timeout_s))

    def _describe_timeout(self, operation: str, timeout_s: float) -> Cause:
        cause = f"the load generator sent no message for {timeout_s:g} s during {operation}"
        advice = (
            f"Read {BENCHMARK_LOG}, and check that the tokenizer, the data set and cache_dir are readable on its node."
        )
        if self._unparsed_line:
            cause += f"; its last output line is not a message: {self._unparsed_line.decode(errors='replace')}"
            advice = "Check for an srun option, plugin or wrapper that rewrites a step's stdout, such as --label."
        advice += " policy.stall_s sets the timeout."
        return Cause(code=CauseCode.CLIENT_TIMEOUT, cause=cause, advice=advice, step="client", role="client")

    def _start_stage(self, progress: PointProgress, stage: str, command: messages.GeneratorCommand) -> None:
        self._context.set_progress(progress)
        self._progress = replace(progress, stage=stage)
        self._commands.put_nowait(command)

    async def run_step(self, serving: ServingPlan, first_load: LoadSpec) -> None:
        """Run the load generator until cancelled. All loads must have the tokenizer of `first_load`."""
        context, site, benchmark = self._context, self._context.spec.site, self._context.plan.benchmark
        cache_directory = Path(site.cache_dir or context.log_directory, "prompts")
        # The recipe's other variables are meant for its container, whose paths do not exist here.
        env = {name: value for name, value in benchmark.params.get("env", {}).items() if name == "OPENAI_API_KEY"}
        step = Step(
            name="client",
            role="client",
            nodes=(benchmark.node,),
            argv=(
                site.python,
                "-I",
                "-m",
                "orchestrator.loadgen.job_step",
                benchmark.params.get("url", serving.url),
                serving.model_name,
                str(cache_directory),
            ),
            log=BENCHMARK_LOG,
            env=env | {"OPENBLAS_NUM_THREADS": "1"},
            lifetime="task",
        )
        self._is_externally_timed = True
        frame = await get_chat_frame(context, first_load)
        self._is_externally_timed = False
        async with context.open_step(step, pipes=True) as process:
            assert process.stdin and process.stdout
            write_task = asyncio.create_task(self._write_commands(process.stdin, frame))
            try:
                async for line in process.stdout:
                    # A site's task prolog may print before our program starts.
                    if line.startswith(b'{"type"') and line.endswith(b"\n"):
                        self._handle_event(_decode_event(line))
                    else:
                        self._unparsed_line = line.strip()[:_MAX_QUOTED_BYTES]
                exit_status = await process.wait()
            finally:
                write_task.cancel()
                process.stdin.close()
        cause = f"the load generator exited with status {exit_status}"
        raise AttemptError(Cause(code=CauseCode.STEP_EXITED, cause=cause, step=step.name, role=step.role))

    async def _write_commands(self, pipe: asyncio.StreamWriter, frame: ChatFrame | None) -> None:
        container, cwd = self._context.plan.benchmark.container, self._context.spec.cwd
        while True:
            command = await self._commands.get()
            if not isinstance(command, messages.PrefetchCommand):
                command.load = resolve_dataset_path(command.load, container, cwd)
            command.load = replace(command.load, chat_frame=frame)
            pipe.write(encode_json(command))

    def _handle_event(self, event: messages.GeneratorEvent) -> None:
        self._message_count += 1
        self._unparsed_line = b""
        if isinstance(event, messages.TrafficEvent | messages.WarmUpEndedEvent | messages.TrafficEndedEvent):
            self._is_externally_timed = isinstance(event, messages.TrafficEvent) and event.in_flight > 0
        match event:
            case messages.TrafficEvent() if self._progress:
                self._context.report_traffic(in_flight=event.in_flight, received=event.received)
                self._context.set_progress(replace(self._progress, done=event.done, total=event.total))
            case messages.WarmUpEndedEvent():
                self._warm_up_events.put_nowait(event)
            case messages.TrafficEndedEvent():
                self._traffic_ended_events.put_nowait(event)
            case messages.SummaryEvent():
                self._summaries.pop(event.partial_path).set_result(event.summary)
            case messages.WorkloadErrorEvent():
                raise AttemptError(
                    Cause(
                        code=CauseCode.INVALID_POINT,
                        cause=f"cannot generate the prompts: {event.what}",
                        advice=event.hint,
                        family="configuration",
                        step="client",
                        role="client",
                    )
                )
