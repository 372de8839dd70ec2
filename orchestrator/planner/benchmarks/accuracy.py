"""Points that score a model's answers with an `in_image` script: GSM8K, MMLU, GPQA Diamond and LongBench v2."""

from orchestrator.engines.arguments import Flags, format_flags
from orchestrator.engines.registry import ENGINES
from orchestrator.model.plan import BenchmarkPoint
from orchestrator.model.records import replace
from orchestrator.planner.benchmarks.client import WorkloadContext, build_client_step, build_script_command

# `run_eval` sends SGLang's own `return_meta_info`. Dynamo answers 400, which is scored as a wrong answer.
_IGNORE_UNSUPPORTED_FIELDS = {"DYN_IGNORE_OPENAI_FE_UNSUPPORTED_FIELDS": "true"}


def build_gsm8k_points(context: WorkloadContext) -> list[BenchmarkPoint]:
    """Use SGLang's `run_eval` if the engine's image has it, and otherwise the few-shot client."""
    deployment, dataset_path = context.deployment, context.settings.dataset_path
    flags = _resolve_flags(
        context, num_examples=1319, num_shots=5, num_threads=512, repeat=1, temperature=None, top_p=None, top_k=None
    )
    if ENGINES[deployment.workers[0].engine].includes_run_eval:
        flags |= _resolve_flags(context, max_tokens=16384) | {"gsm8k-data-path": dataset_path}
        return [_build_run_eval_point(context, "gsm8k", flags)]
    flags |= _resolve_flags(context, max_tokens=256)
    flags |= {"data": dataset_path, "url": deployment.public_url, "model": deployment.model_name}
    return [_build_scored_point(context, "few_shot_gsm8k", flags)]


def build_mmlu_points(context: WorkloadContext) -> list[BenchmarkPoint]:
    flags = _resolve_flags(context, num_examples=200, max_tokens=2048, repeat=8, num_threads=512)
    return [_build_run_eval_point(context, "mmlu", flags)]


def build_gpqa_points(context: WorkloadContext) -> list[BenchmarkPoint]:
    flags = _resolve_flags(context, num_examples=198, max_tokens=32768, repeat=8, num_threads=128)
    return [_build_run_eval_point(context, "gpqa", flags)]


def build_longbench_points(context: WorkloadContext) -> list[BenchmarkPoint]:
    flags = _resolve_flags(
        context, num_examples=None, max_tokens=16384, num_threads=16, max_context_length=128000, dataset_path=None
    )
    flags["categories"] = ",".join(context.settings.categories) or None
    return [_build_run_eval_point(context, "longbench_v2", flags)]


def _resolve_flags(context: WorkloadContext, **defaults: object) -> Flags:
    """Return these benchmark keys as flags, each with its default if the recipe has no value."""
    values = {key: getattr(context.settings, key) for key in defaults}
    return {key.replace("_", "-"): defaults[key] if value is None else value for key, value in values.items()}


def _build_scored_point(context: WorkloadContext, client: str, flags: Flags, *extra_argv: str) -> BenchmarkPoint:
    flags = {"out": f"{context.resolve_execution().log_directory}/accuracy"} | flags
    step = build_client_step(context, [*build_script_command(context, client, flags), *extra_argv])
    return BenchmarkPoint(name=context.settings.type, step=step, reader="accuracy", client=client, evaluates=True)


def _build_run_eval_point(context: WorkloadContext, eval_name: str, flags: Flags) -> BenchmarkPoint:
    """Run SGLang's `run_eval` in the client's image. This also adds a variable to Dynamo's frontends."""
    deployment, steps = context.deployment, context.builder.steps
    if context.inputs.uses_dynamo:
        for step in [step for step in steps.values() if step.role == "frontend"]:
            steps[step.name] = replace(step, env=_IGNORE_UNSUPPORTED_FIELDS | step.env)
    flags = {"base-url": deployment.public_url, "model": deployment.model_name, "eval-name": eval_name} | flags
    script_flags = {"tokenizer": context.resolve_execution().model_directory}
    return _build_scored_point(context, "score_with_sglang", script_flags, "--", *format_flags(flags))
