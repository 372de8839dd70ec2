"""What a cached image costs a submit, and what a second job spends on set-up.

    python benchmarks/image_cache.py [--runtime apptainer|pyxis] [--files 200000] [--only hit|jobs]

A hit is timed beside what launcher scripts do: take a lock and list the squash file. The jobs run the real
Dynamo in an image that lacks it, pulled from a registry on loopback. Their baseline installs Dynamo inside
the job, with the nodes held. pip fetches it from PyPI, or from PIP_INDEX_URL.
"""

import argparse
import asyncio
import json
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from statistics import median

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from orchestrator.cli.output import format_table
from orchestrator.lab.environments import DYNAMO_VERSION
from tests.support import images
from tests.support.image_cache import ImageCacheHarness, build_image_plan
from tests.support.jobs import submit_recipe
from tests.support.lab import get_tokenizer_directory, install_dynamo, start_lab
from tests.support.registry import DockerRegistry


def measure_cache_hit(cache: ImageCacheHarness, registry: DockerRegistry, files: int) -> None:
    large = cache.directory / "large.sqsh"
    root, names = cache.directory / "empty", cache.directory / "names"
    root.mkdir()
    lines = [f"package-{index} d 755 0 0" for index in range(files // 100)]
    lines += [f"package-{index // 100}/module-{index}.py s 644 0 0 target" for index in range(files)]
    names.write_text("\n".join(lines) + "\n")
    subprocess.run(["mksquashfs", root, large, "-pf", names], check=True, capture_output=True)
    os.truncate(large, 30 * 10**9)
    digest = registry.push_image("bench/shell:1", [images.build_shell_layer()])
    cases = {
        f"a 30 GB file with {files:,} names": str(large),
        "a digest": f"{registry.address}/bench/shell@{digest}",
        "a tag, registry on loopback": f"{registry.address}/bench/shell:1",
    }

    async def prepare_ms(reference: str) -> float:
        times = []
        for _ in range(31):
            started = time.perf_counter()
            await cache.prepare_async(build_image_plan(main=reference), job="bench")
            times.append(time.perf_counter() - started)
        return 1000 * median(times[1:])

    def list_ms() -> float:
        started = time.perf_counter()
        argv = ["flock", f"{large}.lock", "unsquashfs", "-l", large]
        subprocess.run(argv, stdout=subprocess.DEVNULL, check=True)
        return 1000 * (time.perf_counter() - started)

    baseline = median(list_ms() for _ in range(5))
    rows = [("baseline: lock and list that file", f"{baseline:.1f}", "1")]
    for name, reference in cases.items():
        ms = asyncio.run(prepare_ms(reference))
        rows.append((name, f"{ms:.1f}", f"{ms / baseline:.3f}"))
    print(format_table(("CACHE HIT", "MS", "RATIO"), rows))


def measure_jobs(cache: ImageCacheHarness, registry: DockerRegistry) -> None:
    system = images.read_dynamo_libraries()
    certificates = os.environ.get("PIP_CERT", "/etc/ssl/certs/ca-certificates.crt")
    system[certificates] = Path(certificates).read_bytes()
    registry.push_image(
        "bench/engine:1",
        [
            images.build_shell_layer(),
            images.build_python_layer(install_dynamo() / "python3"),
            images.build_layer(system),
        ],
    )
    index = os.environ.get("PIP_INDEX_URL", "https://pypi.org/simple")
    env = {**cache.runtime_env, "PIP_INDEX_URL": index, "DYNAMO_EXTRA_INDEX_URL": index}
    recipe = {
        "model": {"path": str(get_tokenizer_directory()), "container": f"{registry.address}/bench/engine:1"},
        "roles": {"decode": {"nodes": "colocate"}},
    }
    derived = {"dynamo": {"install": True, "source": {"pypi": DYNAMO_VERSION}}}
    in_job = {"setup_script": "install.sh", "policy": {"waive": ["missing-package"]}}

    os.environ["PATH"] += f":{cache.keys['path'][-1]}"
    # Only the rootless lab's nodes reach the package index, as the baseline must.
    with start_lab(1, rootless=True, plugstack=images.build_plugstack(cache.cluster.runtime, cache.directory)) as lab:
        cluster = cache.write_lab_profile(lab, import_on="login")
        install = f"python3 -m pip install -q --break-system-packages --cert {certificates} ai-dynamo=={DYNAMO_VERSION}"
        (cache.directory / "configs/install.sh").write_text(install)
        measured = {}
        for name, keys in (("first job", derived), ("second job", derived), ("baseline: install in the job", in_job)):
            job = submit_recipe(lab, cache.directory, recipe, keys, cluster=cluster, env=env)
            lab.run_cli("wait", job.id, check=False, timeout=1800)
            status = job.get_status()
            assert status["state"] == "succeeded", json.dumps(status["cause"])
            measured[name] = (status["account"]["preparing_s"], status["account"]["bring_up_s"])
    baseline = measured["baseline: install in the job"][1]
    rows = [(name, f"{off:.2f}", f"{held:.1f}", f"{held / baseline:.2f}") for name, (off, held) in measured.items()]
    print(format_table(("JOB", "PREPARING S", "BRING-UP S (NODES HELD)", "RATIO"), rows))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--runtime", choices=images.RUNTIMES, default="apptainer")
    parser.add_argument("--files", type=int, default=200_000)
    parser.add_argument("--only", choices=("hit", "jobs"))
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as directory:
        cache, registry = ImageCacheHarness(Path(directory), options.runtime), DockerRegistry(Path(directory))
        try:
            if options.only != "jobs":
                measure_cache_hit(cache, registry, options.files)
            if options.only != "hit":
                measure_jobs(cache, registry)
        finally:
            registry.close()


if __name__ == "__main__":
    main()
