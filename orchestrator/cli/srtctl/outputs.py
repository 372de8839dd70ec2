"""Writes the files that srtctl creates next to a job's logs, in `outputs/<Slurm id>/`."""

import json
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from datetime import UTC, datetime
from pathlib import Path
from typing import Any

from orchestrator.cli.srtctl.records import ApplyError
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.config.migration import to_yaml
from orchestrator.config.recipes import RecipeVariant
from orchestrator.model.errors import SlurmserveError
from orchestrator.model.job import JobView
from orchestrator.model.plan import WORKER_ROLES, Plan
from orchestrator.model.secrets import SecretRedactor


@dataclass(frozen=True)
class RecipeFile:
    """A variant with its file as it was submitted, since the file may be edited or deleted while the job runs."""

    variant: RecipeVariant
    source: bytes
    mode: int


def read_recipe_file(variant: RecipeVariant) -> RecipeFile:
    with _classify_os_error("job_preparation_failed"):
        return RecipeFile(variant, Path(variant.path).read_bytes(), Path(variant.path).stat().st_mode)


def get_slurm_job_name(plan: Plan) -> str:
    return plan.sbatch[0].get("job-name", plan.name)


def render_sbatch_header(plan: Plan) -> str:
    """Return the job's sbatch options as `#SBATCH` lines."""
    components = [
        "\n".join(f"#SBATCH --{name}={value}" if value else f"#SBATCH --{name}" for name, value in items.items())
        for items in ({"job-name": get_slurm_job_name(plan)} | component for component in plan.sbatch)
    ]
    return "\n#SBATCH hetjob\n".join(components)


def require_local_cluster(cluster: ClusterConfig, command: str) -> None:
    if cluster.ssh:
        raise SlurmserveError(
            f"{command} writes its output directories locally, but the cluster has ssh: {cluster.ssh}",
            hint="Run it on the login node, or use `slurmserve submit` without --output.",
        )


def write_outputs(
    output_directory: Path, job: JobView, plan: Plan, recipe_file: RecipeFile, *, slurm_job_id: str
) -> Path:
    """Write the recipe copies, the batch script and the metadata file. Return the path of the last.

    Raises ApplyError with srtctl's code for the file that failed.
    """
    metadata = _build_metadata(job, plan, recipe_file.variant, slurm_job_id)
    lock = {"slurm_job_id": slurm_job_id, "slurmserve_job": job.job, "generated_at": metadata["generated_at"]}
    with _classify_os_error("job_preparation_failed"):
        _write_recipe_copies(output_directory, recipe_file, lock)
        infra_log = output_directory / "logs" / "infra.out"
        if any(step.name == "etcd" for step in plan.steps) and not infra_log.is_symlink():
            infra_log.symlink_to("etcd.out")
    with _classify_os_error("sbatch_archive_failed"):
        # An attempt that ran in another job's allocation may have no script.
        script_file = Path(job.attempts[-1].directory, "batch.sh")
        shebang, _, script = (script_file.read_text() if script_file.exists() else "#!/bin/sh").partition("\n")
        (output_directory / "sbatch_script.sh").write_text(f"{shebang}\n{render_sbatch_header(plan)}\n{script}")
    path = output_directory / f"{slurm_job_id}.json"
    with _classify_os_error("metadata_write_failed"):
        path.write_text(json.dumps(metadata, indent=2))
    return path


@contextmanager
def _classify_os_error(srtctl_code: str) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise ApplyError(srtctl_code, error) from error


def _write_recipe_copies(output_directory: Path, recipe_file: RecipeFile, lock: dict[str, str]) -> None:
    variant, source = recipe_file.variant, recipe_file.source
    resolved = {"schema": 2} | variant.recipe.data(only_given=True)
    # A recipe can be protected by its directory, so its own mode does not show that others may read it.
    has_secrets = SecretRedactor(resolved, source.decode(errors="replace")).secrets
    mode = 0o600 if has_secrets else recipe_file.mode & 0o666 | 0o200
    copies = {"recipe.lock.yaml": resolved | {"lock": lock}}
    if variant.variant != "base" or "base" in variant.tree:
        copies[f"config_{_get_variant_suffix(variant.variant)}.yaml"] = resolved
    contents = {name: to_yaml(document).encode() for name, document in copies.items()}
    for name, content in (contents | {"config.yaml": source}).items():
        (output_directory / name).unlink(missing_ok=True)
        (output_directory / name).touch(mode=mode)
        (output_directory / name).write_bytes(content)


def _get_variant_suffix(selector: str) -> str:
    """Return the file name suffix for `selector`, such as `tp_1` for `zip_override_tp[1]`."""
    return re.sub(r"[^\w.-]+", "_", re.sub(r"^(zip_)?override_", "", selector)).strip("_")


def _build_metadata(job: JobView, plan: Plan, variant: RecipeVariant, slurm_job_id: str) -> dict[str, Any]:
    recipe = variant.recipe
    roles = recipe.roles.get_present()
    resources: dict[str, Any] = {"gpu_type": plan.gpu_type, "gpus_per_node": plan.gpus_per_node}
    for role in WORKER_ROLES:
        workers = [worker for worker in plan.workers if worker.role == role]
        nodes = roles[role].nodes if role in roles else None
        resources[f"{role}_nodes"] = 0 if nodes == "colocate" else nodes
        resources[f"{role}_workers"] = len(workers)
        resources[f"gpus_per_{role}"] = workers[0].gpus if workers else None
    optional = {"tags": list(job.tags), "setup_script": recipe.setup_script}
    return {
        "version": "2.0",
        "orchestrator": True,
        "job_id": slurm_job_id,
        "job_name": get_slurm_job_name(plan),
        "slurmserve_job": job.job,
        "generated_at": datetime.fromtimestamp(job.created_at, UTC).strftime("%Y-%m-%d %H:%M:%S"),
        "model": {key: getattr(recipe.model, key) for key in ("path", "container", "precision")},
        "resources": resources,
        "backend_type": plan.workers[0].engine if plan.workers else None,
        "frontend_type": recipe.frontend.type,
        "benchmark": {key: getattr(recipe.benchmark, key) for key in ("type", "isl", "osl")},
    } | {key: value for key, value in optional.items() if value}
