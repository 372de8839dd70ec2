"""Implements `slurmserve bench`: runs points against any server, outside a job."""

import asyncio
import gc
import inspect
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import msgspec
import uvloop

from orchestrator import __version__
from orchestrator.host.paths import create_home_directory, get_home_directory
from orchestrator.in_image import engine_encoding
from orchestrator.loadgen.analysis.pass_summary import PassSummary
from orchestrator.loadgen.concurrency_search import ConcurrencySearch, list_missed_goals, scale_load
from orchestrator.loadgen.load_generator import LoadGenerator, open_load_generator
from orchestrator.loadgen.prompts.errors import WorkloadError
from orchestrator.loadgen.prompts.prompt_tokenizer import locate_tokenizer
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.load import ChatFrame, LoadSpec
from orchestrator.model.policy import ConcurrencySearchPolicy, JobPolicy
from orchestrator.model.records import replace
from orchestrator.results.output_directory import reserve_result_path
from orchestrator.results.repeats import expand_repeats
from orchestrator.results.result_file import build_result_fields, finalize_result_file
from orchestrator.results.validation import ValidationResult

ResultCallback = Callable[[dict[str, Any]], None]


def run_points(
    url: str,
    model: str,
    loads: Sequence[LoadSpec],
    policy: JobPolicy,
    *,
    output_directory: Path | None,
    on_result: ResultCallback,
) -> bool:
    """Pass each point's result to `on_result`. Return True if all are valid, or if the search found a result."""
    # Otherwise each full collection, including those at exit, traverses the imported modules.
    gc.freeze()
    frame = _load_chat_frame(loads[0])
    framed = [replace(load, chat_frame=frame) for load in loads]

    async def run_with_generator() -> bool:
        if task := asyncio.current_task():
            task.get_loop().add_signal_handler(signal.SIGTERM, task.cancel)
        async with open_load_generator(
            url,
            model,
            cache_directory=get_home_directory() / "prompts",
            history_directory=get_home_directory() / "sent-prompts",
            stall_s=policy.stall_s,
        ) as generator:
            runner = _StandaloneRunner(generator, url, model, policy, output_directory)
            return await (
                runner.run_search(framed[0], policy.search, on_result)
                if policy.search
                else runner.run_loads(framed, on_result)
            )

    try:
        create_home_directory(get_home_directory())
        if output_directory:
            output_directory.mkdir(parents=True, exist_ok=True)
        return uvloop.run(run_with_generator())
    except asyncio.CancelledError:
        raise SystemExit(128 + signal.SIGTERM) from None
    except BrokenPipeError:
        raise
    except OSError as error:
        raise SlurmserveError(str(error.strerror), where=str(error.filename or "")) from error


def _load_chat_frame(load: LoadSpec) -> ChatFrame | None:
    if not load.needs_engine_encoding:
        return None
    source, directory = inspect.getsource(engine_encoding), locate_tokenizer(load.tokenizer)
    process = subprocess.run(
        [sys.executable, "-c", source, str(load.custom_tokenizer), directory], capture_output=True, text=True
    )
    if process.returncode:
        raise WorkloadError(
            f"cannot be used: {process.stderr.strip().rpartition(chr(10))[2]}",
            where=str(load.custom_tokenizer),
            hint="Install the engine in slurmserve's environment, or run the benchmark as a job.",
        )
    return msgspec.json.decode(process.stdout.splitlines()[-1], type=ChatFrame)


@dataclass(frozen=True)
class _StandaloneRunner:
    generator: LoadGenerator
    url: str
    model: str
    policy: JobPolicy
    output_directory: Path | None

    async def run_loads(self, loads: Sequence[LoadSpec], on_result: ResultCallback) -> bool:
        for load in loads:
            for repeat in expand_repeats(load, self.policy.repeats):
                await self.generator.prepare_load(repeat)
        if self.output_directory:
            # Otherwise an interrupted run would leave an earlier run's results in place of its missing points.
            for load in loads:
                reserve_result_path(self.output_directory, self.model, load, is_valid=True)
        are_all_valid = True
        for load in loads:
            result = await self._measure_point(load)
            on_result(result)
            are_all_valid &= not result["reasons"]
        return are_all_valid

    async def run_search(self, load: LoadSpec, goal: ConcurrencySearchPolicy, on_result: ResultCallback) -> bool:
        search = ConcurrencySearch.from_goal(goal)
        while concurrency := search.next_concurrency:
            result = await self._measure_point(scale_load(load, concurrency))
            search = search.record_trial(goal, result["reasons"], result)
            result |= {
                "meets_goal": search.best == concurrency,
                "notes": (*result["notes"], *list_missed_goals(goal, result)),
            }
            if search.next_concurrency is None:
                outcome = search.get_outcome()
                notes = (*result["notes"], *outcome.notes, *outcome.reasons)
                result |= {"best_concurrency": search.best_concurrency, "notes": notes}
            on_result(result)
        return not search.get_outcome().reasons

    async def _measure_point(self, load: LoadSpec) -> dict[str, Any]:
        partial_path = self.output_directory / f".{os.urandom(4).hex()}.partial" if self.output_directory else None
        runs, validation = [], ValidationResult()
        for repeat in expand_repeats(load, self.policy.repeats):
            summary = await self._measure_uncached(repeat, partial_path)
            runs.append(summary.metrics)
            validation += summary.validate_pass(self.policy.max_failed_share)
        fields = build_result_fields(load, self.model, runs, validation)
        if self.output_directory and partial_path:
            provenance = {"slurmserve": __version__, "url": self.url, "load": load, "search": bool(self.policy.search)}
            path = reserve_result_path(self.output_directory, self.model, load, is_valid=not validation.reasons)
            finalize_result_file(partial_path, fields | {"provenance": provenance}, path)
        return fields

    async def _measure_uncached(self, load: LoadSpec, partial_path: Path | None) -> PassSummary:
        generator = self.generator
        await generator.warm_up(load, lambda progress, total: None)
        measured = await generator.measure_load(load, lambda progress, total: None)
        summary = await generator.summarize_pass(measured, partial_path)
        if measured.sent_pass.is_stalled or not await generator.detect_cached_prompts(measured, summary):
            return summary
        measured = await generator.measure_load(load, lambda progress, total: None, salt_all=True)
        summary = await generator.summarize_pass(measured, partial_path)
        note = "the prompts appeared to be cached, so the point was measured again with varied prompts"
        return replace(summary, notes=(*summary.notes, note))
