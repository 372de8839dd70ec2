import pytest

from tests.support.scripted_server import create_planned_context
from tests.support.timed_server import load_token_counter, run_timed_server


async def test_each_ratio_shares_that_much_of_prompts_that_no_earlier_ratio_sent(tmp_path, tokenizer_dir):
    sweep = {"type": "router", "isl": 1000, "osl": 2, "num_requests": 10, "concurrency": 1, "prefixes": 2}
    with run_timed_server(cache="prefix", count_tokens=load_token_counter(tokenizer_dir)) as server:
        benchmark = sweep | {"prefix_ratios": [0, 0.5, 0.9]}
        results = await create_planned_context(
            tmp_path, server.port, model=str(tokenizer_dir), benchmark=benchmark
        ).run_benchmark()

    assert {result.verdict for result in results} == {"valid"}
    # The first request of each of the two prefixes misses.
    assert [result.metrics["cached_share"] for result in results] == pytest.approx([0, 0.4, 0.72], abs=0.05)
