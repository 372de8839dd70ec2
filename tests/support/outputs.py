"""Writes output directories like srt-slurm's, with metrics from a simple model of a server."""

import json

import yaml


def build_recipe(name, *, image="engine:1.0", model="glm5-fp8", env=None, **benchmark):
    return {
        "name": name,
        "model": {"path": model, "container": image, "precision": "fp8"},
        "resources": {"gpu_type": "b200", "gpus_per_node": 8, "agg_nodes": 1, "agg_workers": 1},
        "environment": env or {},
        "benchmark": {"type": "sa-bench", "isl": 1024, "osl": 1024, "concurrencies": "8x64", **benchmark},
    }


def build_result(concurrency, *, base_ms=8.0, slope_ms=0.1, failed=0, **extra):
    tpot = base_ms + slope_ms * concurrency
    ttft, count = 150 + 3 * concurrency, max(20, concurrency)
    throughput = concurrency * 1024 / (ttft + 1023 * tpot) * 1000
    latencies = {"ttft": ttft, "tpot": tpot, "itl": tpot, "e2el": ttft + 1023 * tpot}
    tails = {"ttft": 3.0, "tpot": 1.2, "itl": 2.0, "e2el": 1.3}
    return {
        "model_id": "served-model",
        "max_concurrency": concurrency,
        "num_prompts": count,
        "completed": count - failed,
        "total_input_tokens": 1024 * (count - failed),
        "total_output_tokens": 1024 * (count - failed),
        "output_throughput": throughput,
        "total_token_throughput": 2 * throughput,
        **{f"median_{name}_ms": value for name, value in latencies.items()},
        **{f"p99_{name}_ms": value * tails[name] for name, value in latencies.items()},
        "input_lens": [1024] * count,
        "output_lens": [0] * failed + [1024] * (count - failed),
        "errors": ["Internal Server Error"] * failed + [""] * (count - failed),
        **extra,
    }


def build_aiperf_summary(concurrency, *, base_ms=8.0, **extra):
    """Return the measurement of `build_result`, in the form of AIPerf's export."""
    metrics = build_result(concurrency, base_ms=base_ms)
    lengths = {"isl": {"mean": 1024.0}, "osl": {"mean": 1024.0}}
    return {
        "aiperf_version": "0.9.0",
        "request_count": {"avg": metrics["completed"]},
        "total_isl": {"avg": metrics["total_input_tokens"]},
        "total_osl": {"avg": metrics["total_output_tokens"]},
        "output_token_throughput": {"avg": metrics["output_throughput"]},
        "inter_token_latency": {"p50": metrics["median_tpot_ms"]},
        "input_config": {
            "models": {"items": [{"name": metrics["model_id"]}]},
            "endpoint": {"extra": {"ignore_eos": True}},
            "datasets": [{"type": "synthetic", "prompts": lengths}],
            "phases": [
                {"kind": "warmup", "type": "concurrency", "concurrency": 1, "exclude_from_results": True},
                {"kind": "profiling", "type": "concurrency", "concurrency": concurrency},
            ],
        },
        **extra,
    }


def write_json(path, value):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(json.dumps(value))
    return path


def write_srt_slurm_job(directory, config, results, *, gpus=8, versions=None):
    benchmark = config["benchmark"]
    points = directory / "logs" / f"sa-bench_isl_{benchmark['isl']}_osl_{benchmark['osl']}"
    points.mkdir(parents=True)
    (directory / "config.yaml").write_text(yaml.safe_dump(config))
    (directory / "logs" / "fingerprint_agg_w0.json").write_text(json.dumps({"frameworks": versions or {}}))
    for each in results:
        lengths = {"total_input_tokens": benchmark["isl"] * each["completed"]}
        write_json(points / f"results_concurrency_{each['max_concurrency']}_gpus_{gpus}.json", each | lengths)
    return directory


def write_job_directory(path, config, results, *, inherited_count=0, created_at=1.0, state="succeeded"):
    """Write a slurmserve job directory. Its first `inherited_count` results come from an earlier job."""
    points = []
    for index, each in enumerate(results):
        concurrency, verdict = each["max_concurrency"], each.get("verdict", "valid")
        name, file = (f"c{concurrency}", f"sa-bench_isl_1024_osl_1024/results_concurrency_{concurrency}_gpus_8.json")
        attempt = int(index >= inherited_count)
        if attempt:
            provenance = {"job": path.name, "name": config["name"], "point": name, "recipe": config}
            keys = {"verdict": verdict, "gpus": 8, "provenance": provenance}
            write_json(path / "attempts/1/logs" / file, each | keys)
        metrics = {key: value for key, value in each.items() if type(value) in (int, float)} | {"gpus": 8}
        labels = {"isl": 1024, "osl": 1024, "concurrency": concurrency, "ended_at": created_at + 1}
        points.append(
            {"point": name, "verdict": verdict, "metrics": metrics, "file": file, "attempt": attempt, **labels}
        )
    write_json(path / "attempts/1/order.json", {"provenance": {"recipe": config}})
    record = {"name": config["name"], "state": state, "created_at": created_at, "planned_points": len(results)}
    write_json(path / "job.json", record | {"points": points, "attempts": [{"number": 1, "outcome": state}]})
    return path


def write_bench_output(path, results, **load):
    """Write what `slurmserve bench --output` does."""
    provenance = {"url": "http://127.0.0.1:8000", "load": {"workload": "random", **load}}
    for each in results:
        keys = {"isl": 1024, "osl": 1024, "verdict": "valid", "provenance": provenance} | each
        prefix = "" if keys["verdict"] == "valid" else "invalid/invalid_"
        write_json(path / f"{prefix}results_concurrency_{each['max_concurrency']}.json", keys)
    return path
