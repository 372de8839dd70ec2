"""Which workers the output check reaches and reports as faulty, and which deployments it skips."""

import itertools
import random
from collections import Counter, deque

import pytest

from orchestrator.engines.atom import AtomEngine
from orchestrator.engines.simulation import find_simulation_reason
from orchestrator.model.plan import WorkerPlan
from orchestrator.model.records import replace
from orchestrator.supervisor.attempt.output_check import output_sampler
from orchestrator.supervisor.attempt.output_check.output_sampler import ALL_WORKERS, OutputSampler
from orchestrator.supervisor.attempt.output_check.prompts import CopyPrompt, MonthsPrompt
from tests.support.planning import DISAGGREGATED_ROLES, make_recipe, plan_recipe


class SimulatedDeployment:
    """Routes each request to one worker of each role. `is_wrong(route, path)` decides its reply."""

    def __init__(self, prefill_count, decode_count, is_wrong, *, routing="round-robin", has_counters=True):
        counts = {"prefill": prefill_count, "decode": decode_count}
        self.workers = [
            WorkerPlan(role=role, index=index, engine="sglang", steps=(), gpus=1)
            for role, count in counts.items()
            for index in range(count)
        ]
        self.request_counts = Counter()
        self.request_count = 0
        self._counts, self._is_wrong, self._has_counters = counts, is_wrong, has_counters
        generator = random.Random(prefill_count * 100 + decode_count)
        self._indices = {
            "round-robin": itertools.count(),
            "random": iter(lambda: generator.randrange(10**6), None),
            "first": itertools.repeat(0),
        }[routing]

    def serve_request(self, route, prompt):
        index = next(self._indices)
        path = {f"{role}-{index % count}" for role, count in self._counts.items()}
        self.request_counts.update(path)
        self.request_count += 1
        if route == "chat" and self._is_wrong("no chat template", path):
            return None
        return f" {prompt.words[1]}......" if self._is_wrong(route, path) else f" {prompt.expected_text}."

    async def request_completion(self, prompt):
        return self.serve_request("months" if isinstance(prompt, MonthsPrompt) else "completion", prompt)

    async def request_chat(self, prompt):
        return self.serve_request("chat", prompt)

    async def get_request_counts(self):
        return dict(self.request_counts) if self._has_counters else {}

    async def run_check(self, **options):
        return await OutputSampler(self.workers, self, self.get_request_counts).find_faults(**options)


@pytest.mark.parametrize("routing", ["round-robin", "random"])
@pytest.mark.parametrize(("prefill_count", "decode_count"), [(1, 1), (3, 2), (2, 16)])
async def test_every_worker_of_a_healthy_deployment_is_reached(prefill_count, decode_count, routing):
    deployment = SimulatedDeployment(prefill_count, decode_count, lambda *_: False, routing=routing)

    finding = await deployment.run_check()

    assert (finding.faulty_workers, finding.unreached_workers, finding.wrong_count) == ((), (), 0)
    assert set(deployment.request_counts) == {worker.name for worker in deployment.workers}


@pytest.mark.parametrize("routing", ["round-robin", "random"])
@pytest.mark.parametrize("faulty", ["prefill-2", "decode-0", "decode-7"])
async def test_one_faulty_worker_among_many_is_named(faulty, routing):
    deployment = SimulatedDeployment(3, 8, lambda route, path: faulty in path, routing=routing)

    finding = await deployment.run_check()

    assert finding.faulty_workers == (faulty,)
    prompt, reply = finding.example
    assert reply == f" {prompt.words[1]}......"


@pytest.mark.parametrize("routes", [{"completion", "chat"}, {"completion", "no chat template"}])
async def test_garbage_without_counters_fails_all_workers(routes):
    deployment = SimulatedDeployment(2, 2, lambda route, _: route in routes, has_counters=False)

    assert (await deployment.run_check()).faulty_workers == (ALL_WORKERS,)


async def test_a_model_that_misses_one_prompt_in_ten_passes():
    generator = random.Random(0)
    wrong_count = 0
    for _ in range(200):
        deployment = SimulatedDeployment(2, 3, lambda *_: generator.random() < 0.1)
        finding = await deployment.run_check()
        assert not finding.faulty_workers
        wrong_count += finding.wrong_count
    assert wrong_count > 100


async def test_a_model_that_copies_only_in_chat_passes():
    finding = await SimulatedDeployment(2, 2, lambda route, _: route == "completion").run_check()

    assert (finding.faulty_workers, finding.unreached_workers) == ((), ())


@pytest.mark.parametrize(("is_tiny", "knows_months"), list(itertools.product([True, False], repeat=2)))
async def test_only_a_tiny_model_may_recite_instead_of_copying(is_tiny, knows_months):
    deployment = SimulatedDeployment(1, 1, lambda route, _: not (route == "months" and knows_months))

    finding = await deployment.run_check(is_tiny_model=is_tiny)

    assert bool(finding.faulty_workers) != (is_tiny and knows_months)


async def test_a_worker_that_the_router_never_uses_is_not_reported_as_checked():
    finding = await SimulatedDeployment(1, 2, lambda *_: False, routing="first").run_check()

    assert (finding.faulty_workers, finding.unreached_workers) == ((), ("decode-1",))


@pytest.mark.parametrize(
    ("reply", "is_copied"),
    [
        (" harbor pencil tiger maple. violet", True),
        ('The user asks for "Violet, Harbor, Pencil,\nTiger, Maple"', True),
        (" harbor.......", False),
        (" harbor harbor harbor harbor", False),
        (" harbor tiger pencil maple", False),
        ("", False),
    ],
)
def test_only_the_words_in_order_count_as_a_copy(reply, is_copied):
    assert CopyPrompt(("violet", "harbor", "pencil", "tiger", "maple")).is_copied_in(reply) == is_copied


@pytest.mark.parametrize(
    ("engine", "decode", "inherited_env", "reason"),
    [
        ("sglang", {}, {}, None),
        ("sglang", {"args": {"load-format": "auto"}}, {"SGLANG_SIMULATE_UNIFORM_EXPERTS": "0"}, None),
        ("mocker", {}, {}, "mockers"),
        ("sglang", {"args": {"load-format": "dummy"}}, {}, "dummy weights"),
        ("trtllm", {"args": {"load_format": "dummy"}}, {}, "dummy weights"),
        ("sglang", {"args": {"disaggregation-transfer-backend": "fake"}}, {}, "KV transfer"),
        ("sglang", {"env": {"SGLANG_SIMULATE_ACC_LEN": "3"}}, {}, "acceptance"),
        ("vllm", {}, {"VLLM_MOE_ROUTING_SIMULATION_STRATEGY": "uniform_random"}, "expert routing"),
    ],
)
def test_only_meaningless_text_is_exempt(engine, decode, inherited_env, reason):
    plan = plan_recipe(
        make_recipe(engine=engine, roles=DISAGGREGATED_ROLES | {"decode": DISAGGREGATED_ROLES["decode"] | decode})
    )

    exemption = find_simulation_reason(plan, inherited_env)

    assert reason in exemption if reason else exemption is None


async def test_a_faulty_worker_is_found_although_its_engines_counters_lag(monkeypatch):
    monkeypatch.setattr(AtomEngine, "counter_lag_s", 0.01)
    monkeypatch.setattr(output_sampler, "_COUNTER_DELAYS_S", (0,))
    deployment = SimulatedDeployment(1, 2, lambda route, path: "decode-1" in path)
    workers = [replace(worker, engine="atom") for worker in deployment.workers]
    snapshots = deque([{}] * 5)

    async def get_late_counts():
        snapshots.append(dict(deployment.request_counts))
        return snapshots.popleft()

    finding = await OutputSampler(workers, deployment, get_late_counts).find_faults()

    assert finding.faulty_workers == ("decode-1",)
