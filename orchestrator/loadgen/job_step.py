"""The load generator as a job step: `python -m orchestrator.loadgen.job_step URL MODEL CACHE_DIRECTORY`."""

import asyncio
import signal
import sys
import time
from pathlib import Path

import uvloop

from orchestrator.loadgen import messages
from orchestrator.loadgen.load_generator import LoadGenerator, open_load_generator
from orchestrator.loadgen.prompt_prefetcher import PromptPrefetcher
from orchestrator.loadgen.prompts.errors import WorkloadError
from orchestrator.loadgen.result_table import format_metrics
from orchestrator.loadgen.sending.sender_process import SenderProgress
from orchestrator.loadgen.sending.stdio import read_messages, write_message

_HEARTBEAT_INTERVAL_S = 1.0
_MIN_WORKER_CPU_S = 0.001


def _report_traffic(progress: SenderProgress, total: int) -> None:
    write_message(messages.TrafficEvent(progress.in_flight, progress.received, progress.done, total))


async def _send_heartbeats() -> None:
    """Report progress while other threads use CPU time. A thread that blocks on a hung mount uses none."""
    previous_cpu_s = 0.0
    while True:
        await asyncio.sleep(_HEARTBEAT_INTERVAL_S)
        worker_cpu_s = time.process_time() - time.thread_time()
        if worker_cpu_s - previous_cpu_s > _MIN_WORKER_CPU_S:
            write_message(messages.HeartbeatEvent())
        previous_cpu_s = worker_cpu_s


async def _execute_command(generator: LoadGenerator, command: messages.GeneratorCommand) -> None:
    load = command.load
    if isinstance(command, messages.PrepareCommand):
        await generator.prepare_load(load)
    elif isinstance(command, messages.WarmUpCommand):
        write_message(
            messages.WarmUpEndedEvent(await generator.warm_up(load, _report_traffic, may_cache=command.may_cache))
        )
    elif isinstance(command, messages.MeasureCommand):
        measured = await generator.measure_load(load, _report_traffic)
        sent_pass = measured.sent_pass
        write_message(messages.TrafficEndedEvent(sent_pass.started_at, sent_pass.started_at + sent_pass.duration_s))
        summary = await generator.summarize_pass(measured, Path(command.partial_path))
        print(format_metrics(load.concurrency, summary.metrics), end="\n\n", file=sys.stderr, flush=True)
        write_message(messages.SummaryEvent(command.partial_path, summary))


async def _serve_commands(url: str, model: str, cache_directory: str) -> None:
    main_task = asyncio.current_task()
    assert main_task
    asyncio.get_running_loop().add_signal_handler(signal.SIGTERM, main_task.cancel)
    prefetcher = PromptPrefetcher(Path(cache_directory))
    try:
        async with (
            open_load_generator(url, model, cache_directory=Path(cache_directory)) as generator,
            asyncio.TaskGroup() as group,
        ):
            group.create_task(_send_heartbeats())
            async for command in read_messages(messages.GeneratorCommand):
                if isinstance(command, messages.PrefetchCommand):
                    await prefetcher.add_load(command.load)
                    continue
                if isinstance(command, messages.WarmUpCommand):
                    prefetcher.stop()
                group.create_task(_execute_command(generator, command))
            main_task.cancel()
    except* WorkloadError as errors:
        error = errors.exceptions[0]
        assert isinstance(error, WorkloadError)
        print(f"error: {error}", file=sys.stderr)
        write_message(
            messages.WorkloadErrorEvent(f"{error.where}: {error.what}" if error.where else error.what, error.hint)
        )
    except* asyncio.CancelledError:
        pass
    finally:
        prefetcher.stop()


if __name__ == "__main__":
    uvloop.run(_serve_commands(*sys.argv[1:]))
