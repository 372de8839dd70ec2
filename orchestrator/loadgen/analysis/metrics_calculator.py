"""Computes sa-bench's metrics from the request records of a pass."""

import os
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import BinaryIO

import msgspec
import numpy as np
from numpy.typing import NDArray

from orchestrator.loadgen.analysis.chunk_timeline import BufferingKind, ChunkTimeline
from orchestrator.loadgen.analysis.length_checks import INPUT_TOLERANCE, InputLengthChecker, measure_output_length
from orchestrator.loadgen.analysis.pass_summary import PassSummary
from orchestrator.loadgen.prompts.prompt_salt import PromptSalt
from orchestrator.loadgen.prompts.request_file import RequestSpec
from orchestrator.loadgen.sending.sender_pool import SentPass
from orchestrator.loadgen.sending.spool import RequestRecord
from orchestrator.loadgen.sending.streamed_reply import TokenUsage
from orchestrator.model.load import LoadSpec
from orchestrator.model.secrets import SecretRedactor
from orchestrator.results.validation import RunEvidence, summarize_errors

_PEAK_WINDOW_S = 10
# Tolerance for a chat template that the server adds, and for its cache's block size.
_SHARED_SLACK_TOKENS = 32
_FAST_QUANTILE = 0.1


@dataclass(slots=True)
class _RequestResult:
    index: int
    request: RequestSpec
    input_len: int
    error: str
    output_len: int = 0
    ttft: float = 0.0
    e2el: float = 0.0
    client_delay_s: float = 0.0
    gaps: NDArray[np.float32] = field(default_factory=lambda: np.empty(0, np.float32))
    text: bytes = b""
    usage: TokenUsage = field(default_factory=TokenUsage)
    is_too_short: bool = False
    is_too_long: bool = False
    buffering: BufferingKind = BufferingKind.NONE


class MetricsCalculator:
    """Calls `count_tokens` and `read_prompt` only where the server's counts are missing or implausible."""

    def __init__(
        self,
        load: LoadSpec,
        sent_pass: SentPass,
        requests: Sequence[RequestSpec],
        records: Iterable[RequestRecord],
        *,
        salt: PromptSalt,
        count_tokens: Callable[[str], int],
        read_prompt: Callable[[int], bytes],
    ) -> None:
        self._load = load
        self._sent_pass = sent_pass
        self._salt = salt
        self._input_checker = InputLengthChecker(load, requests, read_prompt, count_tokens)
        self._tokens_per_second = np.zeros(int(sent_pass.duration_s) + 2)
        missing_error = "the server stopped answering" if sent_pass.is_stalled else "an earlier request failed"
        self._results = [
            _RequestResult(index, request, request.prompt_len + salt.count_added_tokens(index, request), missing_error)
            for index, request in enumerate(requests)
        ]
        redact = SecretRedactor(os.environ)
        for record in records:
            result = self._results[record.index]
            result.error, result.text = redact(record.error), record.text
            if not record.error:
                self._add_record(result, record, count_tokens)
        self._completed = [result for result in self._results if not result.error]
        self._notes = self._choose_input_lengths()

    def _add_record(self, result: _RequestResult, record: RequestRecord, count_tokens: Callable[[str], int]) -> None:
        text_ends = np.frombuffer(record.text_ends, np.uint32)
        stream = ChunkTimeline(np.frombuffer(record.times) - record.started, text_ends, record.text, count_tokens)
        stream = stream.drop_injected_text(record.usage.completion_tokens or result.request.output_len)
        result.usage, result.client_delay_s = record.usage, record.client_delay_s
        result.output_len, result.is_too_short, result.is_too_long = measure_output_length(
            stream, result.request.output_len, reported=record.usage.completion_tokens, hit_length=record.hit_length
        )
        times, result.buffering = stream.measure_token_times(result.output_len)
        result.ttft, result.e2el = float(times[0]), float(times[-1])
        result.gaps = (times[1:] - times[:-1]).astype(np.float32)
        seconds = (times + (record.started - self._sent_pass.started)).astype(int)
        np.add.at(self._tokens_per_second, seconds, result.output_len / len(times))

    def _choose_input_lengths(self) -> tuple[str, ...]:
        """Use the server's token counts for chat, and for a data set with wrong lengths. Return notes."""
        load, completed = self._load, self._completed
        is_chat = load.endpoint == "chat" or load.workload == "agentic"
        nominal, counted = sum(each.input_len for each in completed), sum(map(_get_prompt_tokens, completed))
        differs = not is_chat and abs(counted - nominal) > INPUT_TOLERANCE * nominal
        if is_chat or (differs and load.workload == "dataset"):
            for each in completed:
                each.input_len = _get_prompt_tokens(each)
        note = f"the server counted {counted} input tokens, and sa-bench's rule gives {nominal}"
        return (note,) if differs else ()

    def compute_summary(self, *, trusts_cached_tokens: bool) -> PassSummary:
        """Return the pass's metrics and evidence. A metric without samples is omitted."""
        sent_pass, completed, duration = self._sent_pass, self._completed, self._sent_pass.duration_s
        input_tokens = sum(each.input_len for each in completed)
        output_tokens = sum(each.output_len for each in completed)
        streamed = [each for each in completed if each.buffering in (BufferingKind.NONE, BufferingKind.FIRST_TOKENS)]
        tpots = [(each.e2el - each.ttft) / (each.output_len - 1) for each in streamed if each.output_len > 1]
        key_counts = Counter(each.request.key for each in self._results)
        unique = [each for each in completed if key_counts[each.request.key] == 1]
        reported = {each.index: each.usage.prompt_tokens for each in completed if each.usage.prompt_tokens}
        peak_concurrency = sum(each.peak_sessions for each in sent_pass.sender_reports)
        evidence = RunEvidence(
            requests=len(self._results),
            failed=len(self._results) - len(completed),
            errors=summarize_errors(each.error for each in self._results if each.error),
            cut_short=sum(each.is_too_short for each in completed),
            too_long=sum(each.is_too_long for each in completed),
            held_back=sum(each.buffering is BufferingKind.MOST_TOKENS for each in completed),
            late_starts=sum(each.buffering is BufferingKind.FIRST_TOKENS for each in completed),
            input_mismatch=self._input_checker.find_mismatch(reported) or "",
            concurrency=None if self._load.rate else self._load.concurrency,
            session_count=sum(not each.request.turn for each in self._results),
            peak_concurrency=peak_concurrency,
            output_tokens=output_tokens,
            duration_s=duration,
            stale_share=_compute_stale_share(unique) if trusts_cached_tokens else 0.0,
            client_cpu_share=max((each.cpu_s / duration for each in sent_pass.sender_reports), default=0.0),
            client_late_s=max((each.late_s for each in sent_pass.sender_reports), default=0.0),
            mean_ttft_s=sum(each.ttft for each in completed) / max(1, len(completed)),
            mean_client_delay_s=sum(each.client_delay_s for each in completed) / max(1, len(completed)),
        )
        window = np.ones(_PEAK_WINDOW_S) / _PEAK_WINDOW_S
        gaps = np.concatenate([each.gaps for each in streamed] or [np.empty(0, np.float32)])
        metrics: dict[str, int | float] = {
            "num_prompts": evidence.requests,
            "duration": duration,
            "completed": len(completed),
            "failed": evidence.failed,
            "cut_short": evidence.cut_short,
            "too_long": evidence.too_long,
            "held_back": evidence.held_back + evidence.late_starts,
            "peak_concurrency": peak_concurrency,
            "varied_prompts": sum(self._salt.mask),
            "total_input_tokens": input_tokens,
            "total_output_tokens": output_tokens,
            "request_throughput": len(completed) / duration,
            "output_throughput": output_tokens / duration,
            "total_token_throughput": (input_tokens + output_tokens) / duration,
            "peak_output_tokens_per_s": float(np.convolve(self._tokens_per_second, window, mode="valid").max()),
            **_compute_statistics("ttft", np.array([each.ttft for each in completed])),
            **_compute_statistics("tpot", np.array(tpots)),
            **_compute_statistics("itl", gaps),
            **_compute_statistics("e2el", np.array([each.e2el for each in completed])),
            "benchmark_start_time_unix": sent_pass.started_at,
            "benchmark_end_time_unix": sent_pass.started_at + duration,
            "client_processes": len(sent_pass.sender_reports),
            "client_cpu_share": evidence.client_cpu_share,
            "client_lag_p99_ms": 1000 * max((each.lag_p99_s for each in sent_pass.sender_reports), default=0.0),
        }
        notes, prompt_tokens = self._notes, sum(map(_get_prompt_tokens, completed))
        if not trusts_cached_tokens:
            notes += ("the server calls even a new prompt cached, so its replies give no cached_share",)
        elif any(each.usage.cached_tokens is not None for each in completed):
            cached = sum(each.usage.cached_tokens or 0 for each in completed)
            metrics["cached_share"] = cached / max(1, prompt_tokens)
        if completed and len(reported) == len(completed):
            metrics["server_input_tokens"] = prompt_tokens
        return PassSummary(
            metrics=metrics,
            evidence=evidence,
            own_share=1 - sum(map(_count_unshared_tokens, unique)) / max(1, prompt_tokens),
            notes=notes,
            fast_request=self._find_fast_request(unique),
        )

    def _find_fast_request(self, results: list[_RequestResult]) -> tuple[int, float] | None:
        unsalted = [each for each in results if not self._salt.mask[each.index]]
        if not unsalted:
            return None
        unsalted.sort(key=lambda each: each.ttft / max(1, each.input_len))
        chosen = unsalted[int(_FAST_QUANTILE * len(unsalted))]
        return chosen.index, chosen.ttft

    def write_request_lists(self, file: BinaryIO) -> None:
        """Write sa-bench's per-request lists as an unclosed JSON object, which `finalize_result_file` completes."""
        results = self._results
        lists: dict[str, Iterator[object]] = {
            "input_lens": (each.input_len for each in results),
            "output_lens": (each.output_len for each in results),
            "ttfts": (each.ttft for each in results),
            "itls": (each.gaps.astype(float).round(6).tolist() for each in results),
            "generated_texts": (each.text.decode() for each in results),
            "errors": (each.error for each in results),
        }
        file.write(b"{")
        for name, values in lists.items():
            file.write(b'"%b":[' % name.encode())
            for index, value in enumerate(values):
                file.write((b"," if index else b"") + msgspec.json.encode(value))
            file.write(b"],\n")


def _get_prompt_tokens(result: _RequestResult) -> int:
    return result.usage.prompt_tokens or result.input_len


def _count_unshared_tokens(result: _RequestResult) -> float:
    """Return the number of a first turn's tokens that it does not share with other prompts by design."""
    if result.request.turn:
        return 0.0
    tokens = _get_prompt_tokens(result)
    # Tokens that the server counts beyond `prompt_len` may belong to its chat template.
    template = max(0, tokens - result.request.prompt_len)
    return max(0.0, (1 - result.request.shared_fraction) * tokens - template - _SHARED_SLACK_TOKENS)


def _compute_stale_share(results: Iterable[_RequestResult]) -> float:
    """Return the cached fraction of the unshared tokens of `results`. Those tokens come last in a prompt."""
    cached = total = 0.0
    for each in results:
        unshared = _count_unshared_tokens(each)
        computed = _get_prompt_tokens(each) - (each.usage.cached_tokens or 0)
        cached += max(0.0, unshared - max(0, computed))
        total += unshared
    return cached / max(total, _SHARED_SLACK_TOKENS)


def _compute_statistics(name: str, values: NDArray[np.floating]) -> dict[str, float]:
    """Return the mean, median, deviation and percentiles in milliseconds. `values` are in seconds."""
    if not len(values):
        return {}
    mean = values.mean(dtype=np.float64)
    deviation = values.std()
    median, p90, p99 = np.percentile(values, [50, 90, 99], overwrite_input=True)
    statistics = {"mean": mean, "median": median, "std": deviation, "p90": p90, "p99": p99}
    return {f"{statistic}_{name}_ms": 1000 * float(value) for statistic, value in statistics.items()}
