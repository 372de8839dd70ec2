"""`slurmserve bench`: runs the load generator without a job."""

import math
import os
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

import click

from orchestrator.cli.output import json_option, print_json
from orchestrator.model.errors import UsageError
from orchestrator.model.load import AgenticSpec, LoadSpec
from orchestrator.model.policy import ConcurrencySearchPolicy, JobPolicy
lazy from orchestrator.loadgen.result_table import format_result
lazy from orchestrator.loadgen.standalone import run_points

_LENGTH = click.IntRange(1, 2**24)
_COUNT = click.IntRange(0, 10**7)
_POSITIVE = click.FloatRange(0, min_open=True)
_FILE = click.Path(exists=True, dir_okay=False, resolve_path=True)
_AGENTIC_DEFAULTS = AgenticSpec()
_LOAD_OPTIONS = ("warmup_requests", "range_ratio", "chat_template", "trust_remote_code", "reuse_connections")
_GOAL_OPTIONS = ("max_p99_ttft_ms", "max_p99_itl_ms", "min_tokens_per_user_s")
_AGENTIC_OPTIONS = ("turns", "prefix_tokens", "prefixes", "turn_tokens", "think_time_s")


def _parse_url(context: click.Context, parameter: click.Parameter, text: str) -> str:
    url = text if "://" in text else f"http://{text}"
    try:
        parts = urlsplit(url)
        is_valid = parts.scheme in ("http", "https") and parts.hostname and parts.port != 0
        (parts.hostname or "").encode("idna")
    except ValueError:
        is_valid = False
    if not is_valid or parts.query or parts.username is not None or len(url.split()) > 1:
        raise click.BadParameter("expected a URL such as http://host:8000. Pass an API key in OPENAI_API_KEY.")
    return url


def _parse_concurrencies(context: click.Context, parameter: click.Parameter, texts: tuple[str, ...]) -> list[int]:
    parts = [part.strip() for text in texts for part in text.replace("x", ",").split(",")]
    if not all(part.isdecimal() and len(part) < 10 and int(part) for part in parts):
        raise click.BadParameter(f"expected whole numbers from 1 up, such as 8 or 8,64, got {','.join(texts)!r}.")
    return [int(part) for part in parts]


@click.command("bench", context_settings={"show_default": True})
@click.argument("url", callback=_parse_url)
@click.option("--model", required=True, help="Served model name.")
@click.option("--tokenizer", metavar="PATH|ID", help="Tokenizer directory or Hugging Face id. [default: --model]")
@click.option("--isl", type=_LENGTH, help="Maximum input length in tokens.")
@click.option("--osl", type=_LENGTH, help="Maximum output length in tokens.")
@click.option(
    "--concurrency",
    multiple=True,
    required=True,
    callback=_parse_concurrencies,
    metavar="N[,N...]",
    help="Requests in flight, one point per value. With a search goal, the range to search.",
)
@click.option("--requests", type=click.IntRange(1, 10**7), help="Requests per point. [default: 10 x concurrency]")
@click.option("--warmup-requests", type=_COUNT, default=0, help="Unmeasured requests to send first.")
@click.option("--rate", type=_POSITIVE, help="Poisson arrivals per second. [default: unlimited]")
@click.option("--endpoint", type=click.Choice(["completions", "chat"]), default="completions")
@click.option("--range-ratio", type=click.FloatRange(0, 1), default=0.8, help="Ratio of minimum to maximum length.")
@click.option("--chat-template/--no-chat-template", default=True, help="Apply the chat template to random prompts.")
@click.option("--custom-tokenizer", metavar="NAME", help="As the recipe key. Requires a local install of the engine.")
@click.option("--trust-remote-code", is_flag=True, help="Allow the tokenizer to run its own Python code.")
@click.option("--dataset", type=_FILE, help="Read the prompts from this JSON lines file.")
@click.option("--agentic", is_flag=True, help="Generate multi-turn sessions. Request counts then count sessions.")
@click.option("--trace", type=_FILE, help="Replay the sessions of this JSON lines file.")
@click.option("--turns", type=click.IntRange(1, 10000), default=_AGENTIC_DEFAULTS.turns, help="Turns per session.")
@click.option(
    "--prefix-tokens",
    type=click.IntRange(0, 2**24),
    default=_AGENTIC_DEFAULTS.prefix_tokens,
    help="Tokens per system prompt.",
)
@click.option(
    "--prefixes",
    type=click.IntRange(1, 10000),
    default=_AGENTIC_DEFAULTS.prefixes,
    help="Number of distinct system prompts.",
)
@click.option(
    "--turn-tokens", type=_LENGTH, default=_AGENTIC_DEFAULTS.turn_tokens, help="Tokens that each later turn adds."
)
@click.option(
    "--think-time-s",
    type=click.FloatRange(0),
    default=_AGENTIC_DEFAULTS.think_time_s,
    help="Mean delay between turns, in seconds.",
)
@click.option("--reuse-connections", is_flag=True, help="Keep connections open between requests.")
@click.option("--seed", type=click.IntRange(0, 2**32 - 1), default=0, help="Seed. 0 reproduces sa-bench's prompts.")
@click.option("--repeats", type=click.IntRange(1, 1000), default=1, help="Repeats per point, for confidence intervals.")
@click.option("--max-p99-ttft-ms", type=_POSITIVE, help="Search goal: maximum p99 time to first token.")
@click.option("--max-p99-itl-ms", type=_POSITIVE, help="Search goal: maximum p99 inter-token latency.")
@click.option("--min-tokens-per-user-s", type=_POSITIVE, help="Search goal: minimum tokens/s per user.")
@click.option(
    "--max-failed-share",
    type=click.FloatRange(0, 1),
    default=0.0,
    help="Fraction of requests that may fail in a valid point.",
)
@click.option("--stall-s", type=_POSITIVE, default=JobPolicy().stall_s, help="Timeout in seconds without a token.")
@click.option(
    "--output",
    type=click.Path(file_okay=False, writable=True, path_type=Path),
    help="Directory for the result files, which include per-request metrics.",
)
@json_option
def command(url: str, model: str, output: Path | None, as_json: bool, **options: Any) -> None:
    """Measure an OpenAI-compatible server with sa-bench's workload and metrics.

    Exits with 1 when a point is invalid.

    \b
    Examples:
      slurmserve bench node:8000 --model m --tokenizer /models/m --isl 1024 --osl 128 --concurrency 8,64
      slurmserve bench node:8000 --model m --agentic --isl 4096 --osl 256 --concurrency 32
      slurmserve bench node:8000 --model m --isl 1024 --osl 128 --concurrency 1,512 --max-p99-ttft-ms 2000
    """
    loads, policy = _build_load_specs(model, options), _build_policy(options)
    # Must precede the lazy import of numpy. BLAS is unused, and its thread pool is slow to start.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")

    def print_result(result: dict[str, Any]) -> None:
        print_json(result) if as_json else click.echo(format_result(result))

    if not run_points(url, model, loads, policy, output_directory=output, on_result=print_result):
        raise SystemExit(1)


def _build_load_specs(model: str, options: dict[str, Any]) -> list[LoadSpec]:
    file = options["dataset"] or options["trace"]
    agentic = options["agentic"] or options["trace"]
    if options["dataset"] and agentic:
        raise UsageError("--dataset cannot be combined with --agentic or --trace")
    if not file and not (options["isl"] and options["osl"]):
        raise UsageError("--isl and --osl are required unless --dataset or --trace is given")
    for name, value in options.items():
        if isinstance(value, float) and not math.isfinite(value) and (name, value) != ("rate", math.inf):
            raise UsageError(f"--{name.replace('_', '-')} must be a finite number, got {value}")
    return [
        LoadSpec(
            concurrency=concurrency,
            requests=options["requests"] or 10 * concurrency,
            isl=0 if file else options["isl"],
            osl=0 if file else options["osl"],
            rate=None if options["rate"] == math.inf else options["rate"],
            workload="agentic" if agentic else "dataset" if file else "random",
            endpoint="chat" if agentic else options["endpoint"],
            tokenizer=options["tokenizer"] or model,
            custom_tokenizer=options["custom_tokenizer"],
            dataset_path=file,
            # Points with the same seed and request count would repeat prompts and hit the prefix cache.
            seed=(options["seed"] + (index * options["repeats"] if options["requests"] else 0)) % 2**32,
            agentic=AgenticSpec(**{name: options[name] for name in _AGENTIC_OPTIONS}),
            **{name: options[name] for name in _LOAD_OPTIONS},
        )
        for index, concurrency in enumerate(options["concurrency"])
    ]


def _build_policy(options: dict[str, Any]) -> JobPolicy:
    goals = {name: options[name] for name in _GOAL_OPTIONS if options[name]}
    min_concurrency, max_concurrency = min(options["concurrency"]), max(options["concurrency"])
    if goals and (min_concurrency == max_concurrency or options["requests"]):
        raise UsageError(
            "a search goal needs a range of concurrencies and cannot be combined with --requests",
            hint="Pass --concurrency MIN,MAX and omit --requests.",
        )
    search = ConcurrencySearchPolicy(min_concurrency=min_concurrency, max_concurrency=max_concurrency, **goals)
    return JobPolicy(
        search=search if goals else None, **{name: options[name] for name in ("repeats", "max_failed_share", "stall_s")}
    )
