"""Samples replies until every worker has been reached, and finds the workers whose replies are wrong."""

import asyncio
from collections import Counter, defaultdict
from collections.abc import Awaitable, Callable, Coroutine, Sequence
from dataclasses import dataclass
from typing import Any

from orchestrator.engines.registry import ENGINES
from orchestrator.model.plan import WorkerPlan
from orchestrator.supervisor.attempt.output_check.copy_client import CopyClient
from orchestrator.supervisor.attempt.output_check.prompts import CopyPrompt, MonthsPrompt

ALL_WORKERS = "all workers"
"""Stands for the workers of a role that exports no request counters."""

_MIN_BATCH_SIZE = 4
_MAX_BATCH_COUNT = 8
# A worker is faulty after 6 wrong replies, unless it has first given 2 correct ones. For a model that copies
# 19 prompts of 20, the chance of a false alarm is about 1 in 10 million.
_FAULTY_WRONG_COUNT, _HEALTHY_CORRECT_COUNT = 6, 2
# Confirming a suspect takes fewer replies, since the nodes are held meanwhile.
_CONFIRMING_WRONG_COUNT = 3
_MAX_SAMPLES_PER_WORKER = 24
# An engine updates its request counter shortly after it has sent the last token.
_COUNTER_DELAYS_S = (0, 0.02, 0.1, 0.3)
_LAG_POLL_COUNT = 10

type _RequestFunction = Callable[[CopyPrompt], Coroutine[Any, Any, str | None]]


@dataclass(frozen=True, kw_only=True)
class OutputFinding:
    sample_count: int
    wrong_count: int
    unreached_workers: tuple[str, ...]
    """No correct reply is known to have passed through these workers."""
    faulty_workers: tuple[str, ...] = ()
    example: tuple[CopyPrompt, str] | None = None
    """A prompt, and a faulty worker's reply to it."""


class OutputSampler:
    """The frontend chooses the workers, and their request counters show which it chose. For a single use."""

    def __init__(
        self,
        workers: Sequence[WorkerPlan],
        client: CopyClient,
        get_request_counts: Callable[[], Awaitable[dict[str, float]]],
        *,
        may_bypass_prefill: bool = False,
    ) -> None:
        self._client = client
        self._get_request_counts = get_request_counts
        self._roles: dict[str, list[str]] = defaultdict(list)
        for worker in workers:
            self._roles[worker.role].append(worker.name)
        # Every reply passes through the only worker of a role, so only the other roles need counters.
        self._counted_roles = [
            names for role, names in self._roles.items() if len(names) > 1 or (may_bypass_prefill and role == "prefill")
        ]
        lag_s = max(ENGINES[worker.engine].counter_lag_s for worker in workers)
        self._counter_delays_s = (*_COUNTER_DELAYS_S, *[lag_s / _LAG_POLL_COUNT] * (_LAG_POLL_COUNT if lag_s else 0))
        self._max_role_size = max(map(len, self._roles.values()))
        self._unreached = {worker.name for worker in workers}
        self._sample_count = self._wrong_count = 0
        self._has_unattributed_replies = False
        self._examples: dict[str, tuple[CopyPrompt, str]] = {}

    async def find_faults(self, *, is_tiny_model: bool = False) -> OutputFinding:
        """A healthy deployment takes one concurrent batch. Only a wrong reply leads to serial requests."""
        faulty: set[str] = set()
        if not await self._are_batches_correct():
            faulty = await self._find_faulty_workers(self._client.request_completion, suspects=None)
        if faulty:
            # Some models, such as Gemma, degenerate on raw text that lacks their start token.
            faulty = await self._find_faulty_workers(self._client.request_chat, suspects=faulty)
        if faulty and is_tiny_model:
            faulty = await self._find_faulty_workers(self._client.request_completion, faulty, MonthsPrompt)
        return OutputFinding(
            sample_count=self._sample_count,
            wrong_count=self._wrong_count,
            unreached_workers=tuple(sorted(self._unreached)),
            faulty_workers=tuple(sorted(faulty)),
            example=self._examples[min(faulty)] if faulty else None,
        )

    async def _are_batches_correct(self) -> bool:
        for _ in range(_MAX_BATCH_COUNT):
            prompts = [CopyPrompt.create_sample() for _ in range(max(_MIN_BATCH_SIZE, 2 * self._max_role_size))]
            replies, workers = await self._send_prompts(self._client.request_completion, prompts)
            self._has_unattributed_replies = ALL_WORKERS in workers
            if sum(map(self._check_reply, prompts, replies, strict=True)) < len(prompts):
                return False
            self._unreached -= workers
            if not self._unreached or self._has_unattributed_replies:
                break
        return True

    async def _find_faulty_workers(
        self, request: _RequestFunction, suspects: set[str] | None, prompt_type: type[CopyPrompt] = CopyPrompt
    ) -> set[str]:
        """Return the faulty workers among `suspects`, or among all.

        A suspect is faulty unless shown to be healthy.
        """
        correct_counts: Counter[str] = Counter()
        wrong_counts: Counter[str] = Counter()
        undecided = set(suspects or (name for names in self._roles.values() for name in names))
        if suspects is None and self._has_unattributed_replies:
            undecided = {ALL_WORKERS}
        faulty = set(suspects or ())
        for _ in range(_MAX_SAMPLES_PER_WORKER * self._max_role_size):
            prompt = prompt_type.create_sample()
            [reply], workers = await self._send_prompts(request, [prompt])
            if reply is None:
                break
            is_correct = self._check_reply(prompt, reply)
            (correct_counts if is_correct else wrong_counts).update(workers)
            if is_correct:
                self._unreached -= workers
            for name in workers & undecided:
                if correct_counts[name] >= _HEALTHY_CORRECT_COUNT:
                    undecided.remove(name)
                    faulty.discard(name)
                elif wrong_counts[name] >= (_CONFIRMING_WRONG_COUNT if suspects else _FAULTY_WRONG_COUNT):
                    undecided.remove(name)
                    faulty.add(name)
                    self._examples.setdefault(name, (prompt, reply))
            if not undecided:
                break
        return faulty

    def _check_reply(self, prompt: CopyPrompt, reply: str | None) -> bool:
        is_correct = prompt.is_copied_in(reply or "")
        self._sample_count += 1
        self._wrong_count += not is_correct
        return is_correct

    async def _send_prompts(
        self, request: _RequestFunction, prompts: Sequence[CopyPrompt]
    ) -> tuple[list[str | None], set[str]]:
        """Return the replies, and the names of the workers that they passed through."""
        before = await self._get_request_counts() if self._counted_roles else {}
        async with asyncio.TaskGroup() as group:
            tasks = [group.create_task(request(prompt)) for prompt in prompts]
        replies = [task.result() for task in tasks]
        workers = {names[0] for names in self._roles.values() if names not in self._counted_roles}
        served: dict[str, float] = {}
        for delay_s in self._counter_delays_s if self._counted_roles else ():
            await asyncio.sleep(delay_s)
            after = await self._get_request_counts()
            served = {name: count - before.get(name, 0) for name, count in after.items()}
            if all(sum(served.get(name, 0) for name in names) >= len(prompts) for names in self._counted_roles):
                break
        for names in self._counted_roles:
            used = [name for name in names if served.get(name, 0) > 0]
            # With other traffic, such as a health check, one reply cannot be attributed.
            workers.update(used or [ALL_WORKERS] if len(used) <= len(prompts) else ())
        return replies, workers
