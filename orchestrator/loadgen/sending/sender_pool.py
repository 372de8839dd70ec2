"""Manages a load generator's sender processes, and distributes each pass over them."""

import asyncio
import contextlib
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from itertools import chain
from pathlib import Path

import msgspec

from orchestrator.loadgen.prompts.prompt_salt import PromptSalt
from orchestrator.loadgen.sending.request_sender import RequestTarget
from orchestrator.loadgen.sending.sender_process import SendCommand, SenderProgress, SenderReport, StopCommand
from orchestrator.loadgen.sending.sender_scaler import SenderScaler
from orchestrator.loadgen.sending.spool import RequestRecord, read_records
from orchestrator.model.codec import encode_json
from orchestrator.model.errors import SlurmserveError

# Linux has about 28,000 ephemeral ports per destination, and allocation slows once half are in use.
_MAX_STREAMS_ON_EPHEMERAL_PORTS = 8192
_LOCAL_PORT_RANGE = (10000, 65536)
MAX_STREAMS = 50000
# The offset of the counter file is the next session's index, and a request file has fewer sessions than this.
_QUEUE_END_OFFSET = 2**32

_decode_message = msgspec.json.Decoder(SenderProgress | SenderReport).decode


@dataclass(frozen=True, kw_only=True)
class SentPass:
    """A pass that has been sent."""

    request_file: Path
    spools: tuple[Path, ...]
    started: float
    """On the monotonic clock."""
    started_at: float
    duration_s: float
    sender_reports: tuple[SenderReport, ...]
    is_stalled: bool
    needs_resend: bool = False
    """A sender was saturated, so the pass may have ended early. The next pass has more senders."""

    def read_records(self) -> Iterator[RequestRecord]:
        return chain.from_iterable(map(read_records, self.spools))

    def remove_spools(self) -> None:
        for spool in self.spools:
            spool.unlink()


class SenderPool:
    """Owns its processes until `close`."""

    def __init__(self, scratch_directory: Path) -> None:
        self._scratch_directory = scratch_directory
        self._counter_file = tempfile.TemporaryFile(dir=scratch_directory)  # noqa: SIM115
        self._processes: list[asyncio.subprocess.Process] = []
        self._spawn_lock = asyncio.Lock()
        self._scaler = SenderScaler()

    async def close(self) -> None:
        for process in self._processes:
            with contextlib.suppress(ProcessLookupError):
                process.kill()
        for process in self._processes:
            await process.wait()
        self._counter_file.close()

    async def ensure_capacity(self, concurrency: int) -> None:
        """Start enough processes for `concurrency` streams, and wait until they are ready."""
        async with self._spawn_lock:
            ready_count, counter_fd = len(self._processes), self._counter_file.fileno()
            argv = (sys.executable, "-I" if sys.flags.isolated else "-P", "-m", SendCommand.__module__, str(counter_fd))
            while len(self._processes) < self._scaler.get_process_count(concurrency):
                pipe = asyncio.subprocess.PIPE
                self._processes.append(
                    # In a new session, so that Ctrl-C reaches only the parent. It exits when its stdin closes.
                    await asyncio.create_subprocess_exec(
                        *argv, stdin=pipe, stdout=pipe, pass_fds=[counter_fd], start_new_session=True
                    )
                )
            for process in self._processes[ready_count:]:
                await _read_message(process)

    async def send_pass(
        self,
        request_file: Path,
        target: RequestTarget,
        *,
        salt: PromptSalt,
        concurrency: int,
        rate: float | None,
        has_sessions: bool,
        can_resend: bool,
        stall_s: float | None,
        on_progress: Callable[[SenderProgress], None],
    ) -> SentPass:
        """Send all of `request_file`. Abort if requests are in flight and no token arrives for `stall_s`.

        With `can_resend`, no more sessions start once a sender is saturated while a core is unused. The open
        sessions finish, so that the server is idle when the caller sends the pass again.
        """
        await self.ensure_capacity(concurrency)
        process_count = self._scaler.get_process_count(concurrency)
        processes, pass_id = self._processes[:process_count], os.urandom(6).hex()
        spools = tuple(self._scratch_directory / f"{pass_id}-{rank}.spool" for rank in range(process_count))
        os.lseek(self._counter_file.fileno(), 0, os.SEEK_SET)
        started_at, started = time.time(), time.monotonic()
        for rank, process in enumerate(processes):
            binds_ports = concurrency > _MAX_STREAMS_ON_EPHEMERAL_PORTS
            command = SendCommand(
                target=target,
                request_file=str(request_file),
                salt=salt,
                spool=str(spools[rank]),
                slots=len(range(rank, concurrency, process_count)),
                rate=rate,
                start=started,
                session_prefix=pass_id if has_sessions else None,
                ports=(_LOCAL_PORT_RANGE[0] + rank, _LOCAL_PORT_RANGE[1], process_count) if binds_ports else None,
            )
            _send_command(process, command)

        latest, progressed_at, is_stalled = [SenderProgress()] * process_count, started, False
        needs_resend = False

        def record_load(cpu_s: float, now: float) -> None:
            nonlocal needs_resend
            is_saturated = self._scaler.record_load(
                concurrency=concurrency, process_count=process_count, cpu_s=cpu_s, elapsed_s=now - started
            )
            if is_saturated and can_resend:
                needs_resend = True
                os.lseek(self._counter_file.fileno(), _QUEUE_END_OFFSET, os.SEEK_SET)

        async def wait_for_report(rank: int) -> SenderReport:
            nonlocal progressed_at, is_stalled
            while isinstance(message := await _read_message(processes[rank]), SenderProgress):
                has_progressed, latest[rank] = message.received != latest[rank].received, message
                total = SenderProgress(*map(sum, zip(*map(msgspec.structs.astuple, latest), strict=True)))
                on_progress(total)
                record_load(message.cpu_s, time.monotonic())
                if has_progressed or not total.in_flight:
                    progressed_at = time.monotonic()
                elif stall_s and time.monotonic() - progressed_at > stall_s:
                    is_stalled = True
                    _send_command(processes[rank], StopCommand())
            latest[rank] = msgspec.structs.replace(latest[rank], in_flight=0)
            return message

        reports = tuple(await asyncio.gather(*map(wait_for_report, range(process_count))))
        ended = max(each.ended for each in reports)
        record_load(max(each.cpu_s for each in reports), ended)
        return SentPass(
            request_file=request_file,
            spools=spools,
            started=started,
            started_at=started_at,
            duration_s=ended - started,
            sender_reports=reports,
            is_stalled=is_stalled,
            needs_resend=needs_resend and not is_stalled,
        )


def _send_command(process: asyncio.subprocess.Process, message: SendCommand | StopCommand) -> None:
    assert process.stdin
    if not process.stdin.is_closing():
        process.stdin.write(encode_json(message))


async def _read_message(process: asyncio.subprocess.Process) -> SenderProgress | SenderReport:
    assert process.stdout
    if not (line := await process.stdout.readline()):
        raise SlurmserveError(f"a sender process exited with status {await process.wait()}")
    message: SenderProgress | SenderReport = _decode_message(line)
    return message
