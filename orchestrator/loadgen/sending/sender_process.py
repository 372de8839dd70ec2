"""A process that only sends its share of a pass, so that no other work delays its timestamps."""

import asyncio
import contextlib
import gc
import os
import resource
import sys
from time import monotonic, process_time
from typing import BinaryIO

import msgspec
import uvloop

from orchestrator.loadgen.prompts.prompt_salt import PromptSalt
from orchestrator.loadgen.prompts.request_file import RequestFile, RequestSpec
from orchestrator.loadgen.sending.http_connection import TrafficCounters
from orchestrator.loadgen.sending.lag_monitor import LagMonitor
from orchestrator.loadgen.sending.request_sender import RequestSender, RequestTarget, build_session_headers
from orchestrator.loadgen.sending.spool import pack_record
from orchestrator.loadgen.sending.stdio import read_messages, write_message
from orchestrator.loadgen.sending.streamed_reply import StreamedReply

_PROGRESS_INTERVAL_S = 0.5
_MAX_LAG_S = 0.05
"""An event loop that lags by more than this gives wrong arrival times to the data received meanwhile."""
# Slots start in batches, so that the first slots' tokens are read while the last slots connect.
_SLOT_BATCH_SIZE = 16


class SendCommand(msgspec.Struct, tag=True):
    target: RequestTarget
    request_file: str = msgspec.field(name="script")
    salt: PromptSalt
    spool: str
    slots: int
    rate: float | None
    start: float
    session_prefix: str | None
    ports: tuple[int, int, int] | None


class StopCommand(msgspec.Struct, tag=True):
    """Abort the pass. Unfinished requests leave no record."""


class SenderProgress(msgspec.Struct, tag=True):
    in_flight: int = 0
    received: int = 0
    done: int = 0
    cpu_s: float = 0.0
    """Since the start of the pass."""


class SenderReport(msgspec.Struct, tag=True):
    ended: float
    cpu_s: float
    lag_p99_s: float
    late_s: float
    """The sum of the event loop lags that exceeded `_MAX_LAG_S`."""
    peak_sessions: int
    """The maximum number of simultaneously open sessions."""


class _PassRunner:
    def __init__(self, command: SendCommand, counter_fd: int, request_file: RequestFile, spool: BinaryIO) -> None:
        self._command = command
        self._counter_fd = counter_fd
        self._request_file = request_file
        self._spool = spool
        self._counters = TrafficCounters()
        self._sender = RequestSender(command.target, self._counters, range(*command.ports) if command.ports else None)
        self._lag_monitor = LagMonitor()
        self._open_sessions = self._peak_sessions = 0
        self._initial_cpu_s = process_time()

    async def run_slots(self) -> SenderReport:
        monitor_tasks = [
            asyncio.create_task(each) for each in (self._lag_monitor.sample_lags(), self._report_progress())
        ]
        with contextlib.suppress(asyncio.CancelledError), contextlib.closing(self._sender):
            async with asyncio.TaskGroup() as slots:
                for slot in range(1, self._command.slots + 1):
                    slots.create_task(self._run_slot())
                    if slot % _SLOT_BATCH_SIZE == 0:
                        await asyncio.sleep(0)
        ended = monotonic()
        for task in monitor_tasks:
            task.cancel()
        lags = sorted(self._lag_monitor.list_lags())
        late_s = sum(lag for lag in lags if lag > _MAX_LAG_S)
        return SenderReport(ended, self._measure_cpu_s(), lags[int(0.99 * len(lags))], late_s, self._peak_sessions)

    def _measure_cpu_s(self) -> float:
        return process_time() - self._initial_cpu_s

    async def _report_progress(self) -> None:
        counters = self._counters
        # The first report follows the start of the first slots.
        await asyncio.sleep(0)
        while True:
            write_message(SenderProgress(counters.in_flight, counters.received, counters.done, self._measure_cpu_s()))
            await asyncio.sleep(_PROGRESS_INTERVAL_S)

    async def _run_slot(self) -> None:
        # All senders share this file's offset. The kernel increments it atomically, so it is their work queue.
        while (session := os.lseek(self._counter_fd, 1, os.SEEK_CUR) - 1) < self._request_file.session_count:
            await self._run_session(session)
            self._open_sessions -= 1

    async def _run_session(self, session: int) -> None:
        command, request_file, sender = self._command, self._request_file, self._sender
        headers = build_session_headers(f"{command.session_prefix}-{session}") if command.session_prefix else b""
        indices, history = request_file.read_session(session), b""
        for index in indices:
            request = request_file.read_request(index)
            arrival = command.start + request.wait_s / command.rate if command.rate else 0.0
            if (wait_s := request.wait_s if request.turn else arrival - monotonic()) > 0:
                await asyncio.sleep(wait_s)
            if not request.turn:
                self._open_sessions += 1
                self._peak_sessions = max(self._peak_sessions, self._open_sessions)
            history = history if request.includes_history else b""
            started, reply = await sender.send_request(
                sender.build_payload(history + self._read_prompt(index, request), request.output_len, headers),
                request.output_len,
            )
            self._spool.write(pack_record(index, started, reply, self._estimate_client_delay(started, reply)))
            self._counters.done += 1
            if reply.error:
                # The later turns depend on the missing reply, so they count as failed.
                await asyncio.sleep(0)
                return
            if index != indices[-1]:
                assistant_message = msgspec.json.encode({"role": "assistant", "content": reply.text.decode()})
                history = b"%b%b,%b," % (history, self._read_prompt(index, request), assistant_message)

    def _estimate_client_delay(self, started: float, reply: StreamedReply) -> float:
        """A lag adds to the TTFT if it delays either writing the request or reading the first token."""
        estimate_delay, first_text_at = self._lag_monitor.estimate_delay, reply.find_first_text_time() or started
        sent_at = min(reply.sent_at, first_text_at)
        return estimate_delay(started, sent_at) + estimate_delay(sent_at, first_text_at)

    def _read_prompt(self, index: int, request: RequestSpec) -> bytes:
        return self._command.salt.apply_to_prompt(index, request, self._request_file.read_prompt(index))


async def _run_pass(command: SendCommand, counter_fd: int) -> None:
    with RequestFile(command.request_file) as request_file, open(command.spool, "wb") as spool:
        report = await _PassRunner(command, counter_fd, request_file, spool).run_slots()
    write_message(report)
    gc.collect()


async def _serve_commands(counter_fd: int) -> None:
    write_message(SenderProgress())
    async with asyncio.TaskGroup() as group:
        pass_task = group.create_task(asyncio.sleep(0))
        async for message in read_messages(SendCommand | StopCommand):
            if isinstance(message, StopCommand):
                pass_task.cancel()
            else:
                pass_task = group.create_task(_run_pass(message, counter_fd))
        os._exit(0)


if __name__ == "__main__":
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))
    # A garbage collection over thousands of open streams would delay timestamps by tens of milliseconds.
    gc.freeze()
    gc.disable()
    uvloop.run(_serve_commands(int(sys.argv[1])))
