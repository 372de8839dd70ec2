"""Scores GSM8K by few-shot completion, against any OpenAI-compatible server."""

from __future__ import annotations

import argparse
import http.client
import json
import re
import resource
import statistics
import sys
import time
import urllib.error
import urllib.request
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

_DATASET_URL = "https://raw.githubusercontent.com/openai/grade-school-math/master/grade_school_math/data"
_NUMBER = re.compile(r"(?:(?<![\w)])-)?\d+(?:\.\d+)?")
_STOP_SEQUENCES = ["Question", "Assistant:", "<|separator|>"]
# The job's own servers are never behind the site's proxy.
_DIRECT_OPENER = urllib.request.build_opener(urllib.request.ProxyHandler({}))


def parse_final_number(text: str) -> float | None:
    """Return the number after `####`, as in the worked examples, or else the last number in `text`."""
    body, _, conclusion = text.replace(",", "").partition("####")
    numbers = _NUMBER.findall(conclusion)[:1] or _NUMBER.findall(body)[-1:]
    return float(numbers[0]) if numbers else None


def _parse_rows(data: bytes, where: str) -> list[dict[str, str]]:
    rows = []
    for line_number, line in enumerate(data.splitlines(), 1):
        if not line.strip():
            continue
        try:
            row = json.loads(line)
            is_valid = isinstance(row["question"], str) and parse_final_number(row["answer"]) is not None
        except (ValueError, LookupError, TypeError, AttributeError):
            is_valid = False
        if not is_valid:
            sys.exit(f'Error: {where}:{line_number} needs a "question", and an "answer" that ends in a number.')
        rows.append(row)
    return rows


def _download_split(split: str) -> list[dict[str, str]]:
    with urllib.request.urlopen(f"{_DATASET_URL}/{split}.jsonl", timeout=60) as response:
        return _parse_rows(response.read(), f"{split}.jsonl")


def _load_examples_and_questions(
    path: str | None, shot_count: int
) -> tuple[list[dict[str, str]], list[dict[str, str]]]:
    try:
        if path is None:
            return _download_split("train")[:shot_count], _download_split("test")
        rows = _parse_rows(Path(path).read_bytes(), path)
    except OSError as error:
        sys.exit(f"Error: cannot read {path or _DATASET_URL}: {error}. Set benchmark.dataset_path to a mounted copy.")
    return rows[:shot_count], rows[shot_count:]


def _request_completion(options: argparse.Namespace, prompt: str, seed: int) -> dict[str, Any]:
    sampling = {"temperature": options.temperature, "top_p": options.top_p, "top_k": options.top_k}
    body = {"model": options.model, "prompt": prompt, "max_tokens": options.max_tokens, "stop": _STOP_SEQUENCES}
    body |= {"seed": seed} | {name: value for name, value in sampling.items() if value is not None}
    request = urllib.request.Request(
        f"{options.url}/v1/completions", json.dumps(body).encode(), {"Content-Type": "application/json"}
    )
    try:
        with _DIRECT_OPENER.open(request) as response:
            choice = json.load(response)["choices"][0]
        return {"text": choice["text"] or "", "finish_reason": choice.get("finish_reason")}
    except urllib.error.HTTPError as error:
        return {"text": "", "error": f"HTTP {error.code}: {error.read(200).decode(errors='replace')}"}
    except (OSError, http.client.HTTPException, ValueError, LookupError, TypeError) as error:
        return {"text": "", "error": repr(error)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    for name in ("out", "url", "model", "data"):
        parser.add_argument(f"--{name}")
    for name in ("num-examples", "num-shots", "num-threads", "max-tokens", "repeat", "top-k"):
        parser.add_argument(f"--{name}", type=int)
    parser.add_argument("--temperature", type=float, default=0.0)
    parser.add_argument("--top-p", type=float)
    options = parser.parse_args()
    _, max_open_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (max_open_files, max_open_files))

    examples, questions = _load_examples_and_questions(options.data, options.num_shots)
    questions = questions[: options.num_examples]
    if not questions:
        sys.exit(f"Error: {options.data} has no question left after {options.num_shots} worked examples.")
    few_shot_prompt = "".join(f"Question: {row['question']}\nAnswer: {row['answer']}\n\n" for row in examples)

    def grade_question(index: int) -> dict[str, Any]:
        run, row = index // len(questions), questions[index % len(questions)]
        answer = _request_completion(options, f"{few_shot_prompt}Question: {row['question']}\nAnswer:", seed=42 + run)
        given, expected = parse_final_number(answer["text"]), parse_final_number(row["answer"])
        return {"run": run, "question": row["question"], "given": given, "correct": given == expected, **answer}

    started_at = time.monotonic()
    with ThreadPoolExecutor(options.num_threads) as pool:
        samples = list(pool.map(grade_question, range(options.repeat * len(questions))))
    scores = [
        statistics.fmean(sample["correct"] for sample in samples if sample["run"] == run)
        for run in range(options.repeat)
    ]
    result = {
        "score": statistics.fmean(scores),
        "scores": scores,
        "invalid_rate": statistics.fmean(sample["given"] is None for sample in samples),
        "truncated_rate": statistics.fmean(sample.get("finish_reason") == "length" for sample in samples),
        "latency": time.monotonic() - started_at,
        "requests": len(samples),
        "errors": [sample["error"] for sample in samples if "error" in sample],
        "num_questions": len(questions),
        "num_shots": len(examples),
        "max_tokens": options.max_tokens,
    }
    output_directory = Path(options.out)
    output_directory.mkdir(parents=True, exist_ok=True)
    (output_directory / "gsm8k_samples.jsonl").write_text("".join(f"{json.dumps(sample)}\n" for sample in samples))
    (output_directory / "gsm8k.json").write_text(json.dumps(result, indent=2))
    print(f"Score: {result['score']:.3f} over {len(samples)} answers")


if __name__ == "__main__":
    main()
