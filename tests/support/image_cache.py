"""An image cache in a test's directory, used through the daemon's functions and through the CLI."""

import asyncio
import json
import os
import subprocess
from pathlib import Path

import yaml

from orchestrator.config.cluster_loader import load_cluster
from orchestrator.host.factory import create_host
from orchestrator.images.preparation import prepare_plan_artifacts
from orchestrator.images.requirements import find_cached_artifacts
from orchestrator.model.plan import BenchmarkPlan, ImageSpec, Plan
from orchestrator.slurm.client import SlurmClient
from tests.support.images import create_private_env, find_runtime_bin
from tests.support.lab import CLI
from tests.support.wait import wait_until


def build_image_plan(*, model=None, steps=(), sbatch=({},), **images):
    """Return a plan with only the fields that preparation reads. An image may be a reference string."""
    return Plan(
        recipe="recipe.yaml",
        variant="base",
        name="test",
        nodes=1,
        gpus_per_node=8,
        sbatch=sbatch,
        model=model,
        images={key: ImageSpec(reference=image) if isinstance(image, str) else image for key, image in images.items()},
        steps=steps,
        workers=(),
        serving=None,
        benchmark=BenchmarkPlan(type="manual", node=0),
        port_counts=(0,),
    )


class ImageCacheHarness:
    def __init__(self, directory, runtime="apptainer"):
        self.directory = directory
        self.root = directory / "images"
        self.shims = directory / "shims"
        self.shims.mkdir()
        self.cluster_file = directory / "cluster.yaml"
        self.progress = []
        excluded = ("HF_HOME", "HF_HUB_CACHE", "DOCKER_CONFIG", "ENROOT_CONFIG_PATH")
        self.env = {name: value for name, value in os.environ.items() if name not in excluded}
        self.env |= create_private_env(directory)
        self.keys = {
            "runtime": runtime,
            "import_on": "login",
            "path": [str(self.shims), *([] if runtime == "none" else [str(find_runtime_bin(runtime))])],
            **{f"{name}_dir": str(directory / name) for name in ("images", "cache", "jobs", "configs")},
        }
        self.configure()

    def configure(self, **keys):
        self.keys |= keys
        self.cluster_file.write_text(yaml.safe_dump(self.keys))
        self.cluster = load_cluster(str(self.cluster_file), cwd=self.directory, env=self.env)

    def write_lab_profile(self, lab, **keys):
        """Write the lab's profile with this cache's runtime and directories, and return its path."""
        path = [*yaml.safe_load(lab.cluster_file.read_text())["path"], *self.keys["path"]]
        cache_keys = {key: self.keys[key] for key in ("runtime", "images_dir", "configs_dir")}
        (self.directory / "configs").mkdir(exist_ok=True)
        return str(lab.write_cluster_file(self.directory, **cache_keys | {"path": path} | keys))

    @property
    def runtime_env(self):
        """The variables that keep a submitted job's containers in the test's directory."""
        return {name: value for name, value in self.env.items() if name.startswith(("XDG_", "APPTAINER_"))}

    async def prepare_async(self, plan, **options):
        host = create_host(self.cluster.ssh)
        try:
            slurm, progress = SlurmClient(host, self.cluster.env), self.progress.append
            return await prepare_plan_artifacts(
                plan, self.cluster, host=host, slurm=slurm, env=self.env, progress=progress, **options
            )
        finally:
            await host.close()

    def prepare_plan(self, plan, **options):
        return asyncio.run(self.prepare_async(plan, **options))

    def prepare_image(self, image, **options):
        """Prepare one image and return its PreparedImage."""
        return self.prepare_plan(build_image_plan(main=image), **options).images["main"]

    def find_cached(self, plan):
        return asyncio.run(find_cached_artifacts(plan, self.cluster, host=create_host(None), env=self.env))

    def build_argv(self, *arguments):
        return [*CLI, "images", *map(str, arguments), "--cluster", str(self.cluster_file)]

    def start_cli(self, *arguments):
        pipe = subprocess.PIPE
        return subprocess.Popen(self.build_argv(*arguments), env=self.env, stdout=pipe, stderr=pipe, text=True)

    def run_cli(self, *arguments, status=0):
        result = subprocess.run(self.build_argv(*arguments), env=self.env, capture_output=True, text=True)
        assert result.returncode == status, result.stdout + result.stderr
        assert "Traceback" not in result.stderr
        return result

    def run_json(self, *arguments, **options):
        return [json.loads(line) for line in self.run_cli(*arguments, "--json", **options).stdout.splitlines()]

    def list_names(self, directory):
        return sorted(path.name for path in (self.root / directory).glob("*"))

    def read_lock_holder(self):
        """Return the holder file of the only running importer."""
        (holder_file,) = self.root.glob("locks/*.json")
        return json.loads(holder_file.read_text())

    def install_shim(self, program, script):
        """Replace `program` with the bash `script`, in which the function `real` runs the original."""
        path = self.shims / program
        path.write_text(f'#!/bin/bash\nreal() {{ PATH=${{PATH#*{self.shims}:}} {program} "$@"; }}\n{script}\n')
        path.chmod(0o755)
        return path


def read_image_file(image, name):
    """Return the text of the file `name` in a prepared image, or None."""
    result = subprocess.run(["unsquashfs", "-cat", Path(image.path), name], capture_output=True, text=True)
    return None if result.returncode else result.stdout


def wait_while_running(process, condition):
    """Wait for `condition`, and fail with the output of `process` if that exits first."""
    wait_until(lambda: condition() or process.poll() is not None, timeout_s=200)
    assert condition(), process.communicate()
