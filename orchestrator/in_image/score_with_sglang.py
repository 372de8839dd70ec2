"""Runs SGLang's evaluation, and writes its result together with the errors of failed requests."""

from __future__ import annotations

import argparse
import importlib
import importlib.util
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

# `run_eval` scores a request that logs one of these as a wrong answer, and still exits with 0.
_REQUEST_FAILURE_MARKERS = ("Bad Request Error", "All retry attempts exhausted")
_OUTPUT_PREFIXES = ("Writing report to ", "Writing results to ")
_SGL_EVAL_MODULE = "sglang.test.sgl_eval_utils"


def _score_with_run_eval(arguments: list[str], model: str, tokenizer: str, output_directory: Path) -> dict[str, Any]:
    errors, files = [], []
    with tempfile.TemporaryDirectory() as directory:
        # LongBench loads its tokenizer by the served name, which need not be a name on the hub.
        link = Path(directory, model)
        if os.path.isdir(tokenizer) and Path(directory).resolve() in link.resolve().parents:
            link.parent.mkdir(parents=True, exist_ok=True)
            link.symlink_to(tokenizer)
        argv = [sys.executable, "-u", "-m", "sglang.test.run_eval", *arguments]
        with subprocess.Popen(argv, cwd=directory, stdout=subprocess.PIPE, text=True, errors="replace") as process:
            for line in process.stdout or ():
                print(line, end="", flush=True)
                errors += [line.strip()[:200]] * sum(line.count(marker) for marker in _REQUEST_FAILURE_MARKERS)
                files += [line[len(marker) :].strip() for marker in _OUTPUT_PREFIXES if line.startswith(marker)]
    if process.returncode or not files:
        sys.exit(f"Error: sglang.test.run_eval exited with status {process.returncode}, and gave no result.")
    *reports, result = map(Path, files)
    for report in reports:
        shutil.move(report, output_directory / report.name)
    scores: dict[str, Any] = json.loads(result.read_bytes())
    result.unlink()
    # With repeats, `score` belongs to the last run alone.
    return scores | {"score": scores.get("mean_score", scores.get("score")), "errors": errors}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path)
    parser.add_argument("--tokenizer")
    parser.add_argument("words", nargs="+", help="for run_eval: a value after each flag")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    pairs = (options.words[index : index + 2] for index in range(0, len(options.words), 2))
    flags = {flag[2:].replace("-", "_"): value for flag, value in pairs}
    name, model = flags["eval_name"], flags["model"]
    if importlib.util.find_spec("sglang") is None:
        sys.exit(f"Error: {name} needs SGLang, which this image lacks. Set benchmark.container_image.")
    os.environ.setdefault("OPENAI_API_KEY", "EMPTY")
    # Newer releases refuse GPQA and MMLU in `run_eval`, and score them through the sgl-eval package.
    sgl_eval = importlib.util.find_spec(_SGL_EVAL_MODULE) and importlib.import_module(_SGL_EVAL_MODULE)
    if sgl_eval and name in sgl_eval.SGL_EVAL_BENCHMARKS:
        counts = {key: int(flags[key]) for key in ("num_examples", "max_tokens", "repeat", "num_threads")}
        result = sgl_eval.run_sgl_eval(argparse.Namespace(**flags | counts, sgl_eval_out_dir=options.out))
    else:
        # `run_eval` has another working directory.
        absolute_paths = {value: os.path.abspath(value) for key, value in flags.items() if key.endswith("_path")}
        arguments = [absolute_paths.get(argument, argument) for argument in options.words]
        result = _score_with_run_eval(arguments, model, options.tokenizer, options.out)
    (options.out / f"{name}_{model.replace('/', '_')}.json").write_text(json.dumps(result, indent=2))


if __name__ == "__main__":
    main()
