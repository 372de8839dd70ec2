"""Generates a point's prompts, sends the warm-up and the measured pass, and computes the summary."""

import asyncio
import contextlib
import os
import socket
import tempfile
import time
from collections.abc import AsyncIterator, Callable
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple
from urllib.parse import urlsplit

from orchestrator.host.task_group import open_task_group
from orchestrator.loadgen.analysis.metrics_calculator import MetricsCalculator
from orchestrator.loadgen.analysis.pass_summary import PassSummary
from orchestrator.loadgen.prompt_cache import PromptCache, build_pass_spec, list_warm_up_flags
from orchestrator.loadgen.prompts.errors import WorkloadError
from orchestrator.loadgen.prompts.prompt_salt import PromptHistory, PromptSalt, create_salt
from orchestrator.loadgen.prompts.request_file import RequestFile
from orchestrator.loadgen.sending.http_connection import TrafficCounters
from orchestrator.loadgen.sending.request_sender import RequestSender, RequestTarget, get_url_port
from orchestrator.loadgen.sending.sender_pool import MAX_STREAMS, SenderPool, SentPass
from orchestrator.loadgen.sending.sender_process import SenderProgress
from orchestrator.loadgen.sending.streamed_reply import StreamedReply, TokenUsage
from orchestrator.model.load import LoadSpec
from orchestrator.model.records import replace
from orchestrator.model.secrets import SecretRedactor
from orchestrator.results.validation import MAX_STALE_SHARE

_WARM_UP_RATE = 250.0
# sa-bench waits for the full reply to its trial request, which leaves the GPUs with one stream for minutes. A
# few tokens are enough to exercise prefill, the KV transfer and decode.
_TRIAL_TOKENS = 8
# A prompt counts as cached if its TTFT under load is this much lower than a new prompt's on the idle server.
_CACHED_TTFT_RATIO, _CACHED_TTFT_SAVING_S = 0.5, 0.02
_PROBE_COUNT = 2
# Upper bound on the length of the chat template prefix that all prompts share.
_MAX_TEMPLATE_TOKENS = 128

ProgressCallback = Callable[[SenderProgress, int], None]
"""Called with the progress so far and the pass's total request count."""


@dataclass(frozen=True)
class MeasuredPass:
    load: LoadSpec
    sent_pass: SentPass
    salt: PromptSalt
    trial: _TrialResult
    """If the trial failed, no other request was sent."""
    discarded_count: int = 0
    """The requests that completed in passes that were discarded for a saturated sender."""


class _TrialResult(NamedTuple):
    """The result of one request with a salted, and therefore uncached, prompt."""

    error: str
    ttft_s: float
    usage: TokenUsage

    @property
    def is_reported_cached(self) -> bool:
        """A decode worker may report all tokens transferred from a prefill worker as cached."""
        cached, total = self.usage.cached_tokens or 0, self.usage.prompt_tokens or 0
        return 0 < 0.75 * total < cached and (cached >= total - 1 or cached > _MAX_TEMPLATE_TOKENS)


@contextlib.asynccontextmanager
async def open_load_generator(
    url: str, model: str, *, cache_directory: Path, history_directory: Path | None = None, stall_s: float | None = None
) -> AsyncIterator[LoadGenerator]:
    """Yield a load generator. Leaving the block stops its processes and removes its temporary files.

    `history_directory` persists the keys of the prompts sent, for a server that outlives this generator.
    """
    with tempfile.TemporaryDirectory(prefix="slurmserve-bench-", ignore_cleanup_errors=True) as scratch_directory:
        sender_pool, prompt_executor = SenderPool(Path(scratch_directory)), ThreadPoolExecutor(1)
        try:
            yield LoadGenerator(
                url,
                model,
                PromptCache(cache_directory, Path(scratch_directory)),
                prompt_executor,
                sender_pool,
                history_directory,
                stall_s,
            )
        finally:
            prompt_executor.shutdown(wait=False, cancel_futures=True)
            await sender_pool.close()


class LoadGenerator:
    """For each point, call `warm_up`, `measure_load` and `summarize_pass`. The last may overlap the next point."""

    def __init__(
        self,
        url: str,
        model: str,
        prompt_cache: PromptCache,
        prompt_executor: ThreadPoolExecutor,
        sender_pool: SenderPool,
        history_directory: Path | None,
        stall_s: float | None,
    ) -> None:
        self._url = url
        self._model = model
        self._prompt_cache = prompt_cache
        self._prompt_executor = prompt_executor
        self._sender_pool = sender_pool
        self._stall_s = stall_s
        self._address = ""
        self._request_files: dict[LoadSpec, asyncio.Future[Path]] = {}
        self._history_directory = history_directory
        self._history: PromptHistory | None = None
        self._may_cache = True
        self._trial = _TrialResult("", 0.0, TokenUsage())
        self._accepted_load: LoadSpec | None = None
        """The request shape that the server accepted in the last trial."""

    async def prepare_load(self, load: LoadSpec) -> None:
        """Generate the prompts of `load` and start its sender processes. Raises WorkloadError."""
        async with open_task_group() as group:
            group.create_task(self._generate_prompts(load))
            group.create_task(self._sender_pool.ensure_capacity(load.concurrency))

    async def warm_up(self, load: LoadSpec, on_progress: ProgressCallback, *, may_cache: bool = True) -> float:
        """Send the trial request and the warm-up pass, and return their Unix start time.

        These prompts are salted, so they put no measured prompt in the cache. The trial fails fast if the
        server rejects such requests, and shows how the server reports an uncached prompt.
        """
        await self._generate_prompts(load)
        self._may_cache = may_cache
        started_at = time.time()
        request_shape = replace(build_pass_spec(load, warm_up=False), requests=0, seed=0)
        if may_cache or request_shape != self._accepted_load:
            on_progress(SenderProgress(in_flight=1), 1)
            self._trial = await self._send_trial(load, 0)
            on_progress(SenderProgress(received=1, done=1), 1)
            self._accepted_load = None if self._trial.error else request_shape
        await self._sender_pool.ensure_capacity(load.concurrency)
        if load.warmup_requests and not self._trial.error:
            path = await self._get_request_file(load, warm_up=True)
            salt = _create_uniform_salt(load, path, True)
            sent_pass = await self._send_pass(load, path, salt, _WARM_UP_RATE, on_progress, can_resend=False)
            sent_pass.remove_spools()
        return started_at

    async def measure_load(
        self, load: LoadSpec, on_progress: ProgressCallback, *, salt_all: bool = False
    ) -> MeasuredPass:
        """Send the measured pass. Prompts that the server has received before are salted, or all with `salt_all`.

        A pass that saturates a sender is discarded and sent again with more senders, while there are cores for them.
        """
        path = await self._get_request_file(load, warm_up=False)
        if self._trial.error:
            clocks = {"started": time.monotonic(), "started_at": time.time(), "duration_s": 1e-9}
            sent_pass = SentPass(
                request_file=path, spools=(), sender_reports=(), is_stalled=False, needs_resend=False, **clocks
            )
            return MeasuredPass(load, sent_pass, _create_uniform_salt(load, path, False), self._trial)
        # Sessions hit the cache by design, so a hit on an earlier run's session could not be detected.
        if salt_all or load.workload == "agentic" or not self._may_cache:
            salt = _create_uniform_salt(load, path, self._may_cache)
        else:
            server = f"{self._address} {get_url_port(self._url)} {self._model}"
            self._history = self._history or PromptHistory(self._history_directory, server)
            with RequestFile(path) as request_file:
                salt = create_salt(load, self._history.select_salted(load, request_file.read_all_requests()))
        # The supervisor slows decode once, at the start of the point, so a second pass would be another workload.
        sent_pass = await self._send_pass(load, path, salt, load.rate, on_progress, can_resend=not load.slow_down)
        if sent_pass.needs_resend:
            completed_count = sum(not record.error for record in sent_pass.read_records())
            sent_pass.remove_spools()
            resent = await self.measure_load(load, on_progress, salt_all=salt_all)
            return replace(resent, discarded_count=resent.discarded_count + completed_count)
        return MeasuredPass(load, sent_pass, salt, self._trial)

    async def summarize_pass(self, measured: MeasuredPass, partial_path: Path | None) -> PassSummary:
        """Compute the pass's metrics, and write its per-request lists to `partial_path`."""
        summary = await asyncio.to_thread(self._compute_summary, measured, partial_path)
        if measured.trial.error:
            errors = (f"the trial request failed, so no more were sent: {measured.trial.error}",)
            return replace(summary, evidence=replace(summary.evidence, errors=errors))
        if summary.evidence.requests < measured.load.requests:
            note = f"the data set has only {summary.evidence.requests} of {measured.load.requests} prompts"
            summary = replace(summary, notes=(*summary.notes, note))
        if count := measured.discarded_count:
            note = f"a sender was saturated, so the point was restarted with more processes after {count} requests"
            summary = replace(summary, notes=(*summary.notes, note), discarded_count=count)
        return summary

    async def detect_cached_prompts(self, measured: MeasuredPass, summary: PassSummary) -> bool:
        """Return whether another client had cached the measured prompts. It may send probe requests."""
        if not summary.fast_request:
            return False
        if "cached_share" in summary.metrics:
            return summary.evidence.stale_share > MAX_STALE_SHARE
        index, ttft_s = summary.fast_request
        max_new_ttft_s = max(ttft_s / _CACHED_TTFT_RATIO, ttft_s + _CACHED_TTFT_SAVING_S)
        with RequestFile(measured.sent_pass.request_file) as request_file:
            # The trial sent the first prompt, which in a data set may be much shorter than this one.
            is_comparable = (
                request_file.read_request(index).prompt_len
                <= 2 * request_file.read_request(0).prompt_len + _MAX_TEMPLATE_TOKENS
            )
        if is_comparable and measured.trial.ttft_s <= max_new_ttft_s:
            return False
        for _ in range(_PROBE_COUNT):
            if (await self._send_trial(measured.load, index)).ttft_s <= max_new_ttft_s:
                return False
        return True

    async def _generate_prompts(self, load: LoadSpec) -> None:
        if load.concurrency > MAX_STREAMS:
            raise WorkloadError(
                f"the load generator supports at most {MAX_STREAMS} streams, got concurrency {load.concurrency}"
            )
        for warm_up in list_warm_up_flags(load):
            await self._get_request_file(load, warm_up=warm_up)

    async def _get_request_file(self, load: LoadSpec, *, warm_up: bool) -> Path:
        key = build_pass_spec(load, warm_up=warm_up)
        if key not in self._request_files:
            loop = asyncio.get_running_loop()
            self._request_files[key] = loop.run_in_executor(
                self._prompt_executor, self._prompt_cache.get_request_file, key
            )
            # The first failure ends the generator. Each other exception would log a traceback if never retrieved.
            self._request_files[key].add_done_callback(lambda future: future.cancelled() or future.exception())
        # Unlike `wait`, `shield` logs the future's exception with a traceback once its caller is cancelled.
        await asyncio.wait([self._request_files[key]])
        return self._request_files[key].result()

    def _build_target(self, load: LoadSpec, address: str) -> RequestTarget:
        endpoint = "chat" if load.workload == "agentic" else load.endpoint
        return RequestTarget(self._url, address, self._model, endpoint, load.reuse_connections)

    async def _send_request(self, load: LoadSpec, prompt: bytes, output_len: int) -> tuple[float, StreamedReply]:
        """Send one request from this process, and return its monotonic start time and its reply.

        The first call selects the first of the host's addresses that responds.
        """
        started, reply = 0.0, StreamedReply()
        try:
            async with asyncio.timeout(self._stall_s):
                for address in [self._address] if self._address else await self._resolve_addresses():
                    counters = TrafficCounters()
                    with contextlib.closing(RequestSender(self._build_target(load, address), counters)) as sender:
                        started, reply = await sender.send_request(sender.build_payload(prompt, output_len))
                    if counters.received:
                        self._address = address
                        break
        except TimeoutError:
            reply.set_error(f"no reply within {self._stall_s:g} s")
        except socket.gaierror as error:
            reply.set_error(f"cannot resolve {urlsplit(self._url).hostname}: {error.strerror}")
        return started, reply

    async def _resolve_addresses(self) -> list[str]:
        host, port = urlsplit(self._url).hostname, get_url_port(self._url)
        address_infos = await asyncio.get_running_loop().getaddrinfo(host, port, type=socket.SOCK_STREAM)
        return [str(entry[4][0]) for entry in address_infos]

    async def _send_trial(self, load: LoadSpec, index: int) -> _TrialResult:
        """Send a salted copy of the measured prompt at `index`, for at most `_TRIAL_TOKENS` output tokens."""
        with RequestFile(await self._get_request_file(load, warm_up=False)) as request_file:
            request = request_file.read_request(index)
            prompt = create_salt(load, b"\1").apply_to_prompt(0, request, request_file.read_prompt(index))
        started, reply = await self._send_request(load, prompt, min(request.output_len, _TRIAL_TOKENS))
        first_text_at = reply.find_first_text_time() or started
        return _TrialResult(SecretRedactor(os.environ)(reply.error), first_text_at - started, reply.usage)

    async def _send_pass(
        self,
        load: LoadSpec,
        path: Path,
        salt: PromptSalt,
        rate: float | None,
        on_progress: ProgressCallback,
        *,
        can_resend: bool,
    ) -> SentPass:
        return await self._sender_pool.send_pass(
            path,
            self._build_target(load, self._address),
            salt=salt,
            concurrency=load.concurrency,
            rate=rate,
            has_sessions=load.workload == "agentic",
            can_resend=can_resend,
            stall_s=self._stall_s,
            on_progress=lambda progress: on_progress(progress, len(salt.mask)),
        )

    def _compute_summary(self, measured: MeasuredPass, partial_path: Path | None) -> PassSummary:
        load, sent_pass = measured.load, measured.sent_pass
        with RequestFile(sent_pass.request_file) as request_file:
            calculator = MetricsCalculator(
                load,
                sent_pass,
                request_file.read_all_requests(),
                sent_pass.read_records(),
                salt=measured.salt,
                count_tokens=self._prompt_cache.get_vocabulary(load).count_tokens,
                read_prompt=request_file.read_prompt,
            )
            sent_pass.remove_spools()
            if partial_path:
                with partial_path.open("wb") as file:
                    calculator.write_request_lists(file)
            return calculator.compute_summary(trusts_cached_tokens=not measured.trial.is_reported_cached)


def _create_uniform_salt(load: LoadSpec, path: Path, is_salted: bool) -> PromptSalt:
    with RequestFile(path) as request_file:
        return create_salt(load, bytes([is_salted]) * request_file.request_count)
