"""Parses the scores in accuracy/, from SGLang's `run_eval`, sgl-eval and the few-shot GSM8K client."""

from pathlib import Path

from orchestrator.model.results import select_measured_metrics
from orchestrator.results.json_files import get_list
from orchestrator.results.parsers.base import CommandOutput, ParsedResult, reject_file, require_results
from orchestrator.results.validation import RunEvidence, ValidationResult, summarize_errors, validate_run

_SCORE_KEYS = ("mean_score", "score", "accuracy")
_METRIC_KEYS = ("latency", "invalid_rate", "truncated_rate", "num_questions")


def parse_results(output: CommandOutput) -> list[ParsedResult]:
    results = find_results(output)
    damaged = [result for result in results if not result.metrics]
    return require_results((damaged or results)[:1], "score")


def find_results(output: CommandOutput) -> list[ParsedResult]:
    paths = (path for path in output.list_candidates(".json") if path.parent.name == "accuracy")
    return list(filter(None, (_parse_score_file(path, output) for path in paths)))


def _parse_score_file(path: Path, output: CommandOutput) -> ParsedResult | None:
    parsed = output.parse_file(path)
    if parsed.error:
        return reject_file(path, parsed.error, evaluation=path.stem)
    document = parsed.documents[0] if len(parsed.documents) == 1 else {}
    score_key = next((key for key in _SCORE_KEYS if type(document.get(key)) in (int, float)), None)
    if score_key is None:
        return None
    values = select_measured_metrics(document)
    if score_key not in values:
        return reject_file(path, f"its {score_key} is {document[score_key]}", evaluation=path.stem)
    errors = [str(error) for error in get_list(document, "errors")]
    validation = ValidationResult()
    if errors and "requests" in values:
        evidence = RunEvidence(
            requests=int(values["requests"]), failed=len(errors), errors=summarize_errors(errors), output_tokens=1
        )
        validation = validate_run(evidence, max_failed_share=output.policy.max_failed_share)
    elif errors:
        validation = ValidationResult(
            (f"{len(errors)} failed requests were scored as wrong ({summarize_errors(errors)[0]})",)
        )
    metrics = {"score": values[score_key], "failed": len(errors)} | {
        name: values[name] for name in _METRIC_KEYS if name in values
    }
    return ParsedResult(validation=validation, metrics=metrics, files=(path,), evaluation=path.stem)
