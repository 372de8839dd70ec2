"""Collects a job's inputs, and stores them in its directory."""

import asyncio
import time
from collections.abc import Collection, Mapping
from pathlib import Path

from orchestrator import __version__
from orchestrator.config.cluster_model import ClusterConfig
from orchestrator.daemon.inputs.records import PLAN_INPUT, InputDigest, JobInputs, compute_digest
from orchestrator.daemon.inputs.scan import ScanRequest, ScanResult, ScanSection, scan_files
from orchestrator.daemon.inputs.variables import select_variables
from orchestrator.daemon.state.tracked_job import TrackedJob
from orchestrator.daemon.storage.job_record import JobSpec
from orchestrator.host import paths
from orchestrator.host.base import Host
from orchestrator.images.errors import ImageError
from orchestrator.images.remote_call import LoginNode
from orchestrator.model.codec import FormatError, decode_json, encode_json
from orchestrator.model.plan import Plan
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.model.records import replace
from orchestrator.planner.expansion import expand_variables, resolve_path
from orchestrator.planner.fingerprint import compute_benchmark_digest, compute_deployment_digest

_INPUTS_FILE = "inputs.json"
_SCAN_TIMEOUT_S = 240.0
_OVERSIZED_TTL_S = 600.0
# These keys affect only the queue, checks and storage, or reach a job only through its plan.
_IGNORED_PROFILE_KEYS = frozenset(
    (
        *("limits", "warnings", "reporting", "preflight", "rule_dirs", "policy", "model_paths", "containers"),
        *("jobs_dir", "images_dir", "output_dir", "import_on", "import_sbatch", "git_http_version"),
        *("login_python", "gpu_memory_gib", "node_memory_gib"),
    )
)

# Trees that exceeded a limit, by login node. Without it, each job of a sweep would scan up to the limit.
_oversized_trees: dict[tuple[str | None, str], tuple[float, InputDigest]] = {}


def collect_settings(spec: JobSpec, env: Mapping[str, str], referenced: Collection[str] = ()) -> JobInputs:
    """Return the inputs that are fixed at submission. `referenced` are the variables that the commands read."""
    plan, cluster = spec.plan, ClusterConfig.from_data(spec.cluster)
    profile = {key: value for key, value in cluster.data().items() if key not in _IGNORED_PROFILE_KEYS}
    profile |= {f"env.{name}": value for name, value in profile.pop("env").items()}
    profile["python"] = cluster.build_site_settings().python
    deployment = {
        PLAN_INPUT: compute_deployment_digest(plan),
        "the version of slurmserve": __version__,
        **{f"the cluster profile's {key}": value for key, value in profile.items()},
    }
    benchmark = {"the benchmark's plan": compute_benchmark_digest(plan)}
    if any(
        step.container is None and (step.role == "client" or step.lifetime == "terminal") for step in plan.all_steps
    ):
        benchmark["the working directory"] = spec.cwd
    return JobInputs(
        deployment=_digest_values(deployment) | _digest_variables(plan, env, referenced),
        benchmark=_digest_values(benchmark) | _digest_variables(plan, env, plan.policy.required_env),
        waivers=plan.policy.waive,
    )


async def collect_inputs(
    spec: JobSpec,
    env: Mapping[str, str],
    prepared: PreparedArtifacts,
    host: Host,
    known_trees: dict[str, InputDigest] | None = None,
) -> JobInputs:
    """`known_trees` caches directory scans across calls. Raises HostUnreachableError."""
    scan = await _scan_on_login_node(spec, env, host, {} if known_trees is None else known_trees)
    inputs, plan = collect_settings(spec, env, scan.deployment.referenced_variables), spec.plan
    serving_images = {step.container.image for step in plan.steps if step.container}
    models = {f"the revision of {model.source}": model.revision for model in prepared.extra_models}
    if plan.model:
        models[f"the revision of {plan.model.source}"] = prepared.model_revision or ""
    deployment = inputs.deployment | _digest_values(models) | scan.deployment.entries
    benchmark = inputs.benchmark | scan.benchmark.entries
    benchmark |= _digest_variables(plan, env, scan.benchmark.referenced_variables)
    for key, image in prepared.images.items():
        section = deployment if key in serving_images else benchmark
        section[f"image {plan.images[key].reference} ({key})"] = InputDigest(digest=image.digest)
    # A benchmark's entry that repeats the deployment's would only double the file.
    benchmark = {key: entry for key, entry in benchmark.items() if deployment.get(key) != entry}
    return replace(inputs, deployment=deployment, benchmark=benchmark)


async def read_inputs(job: TrackedJob) -> JobInputs | None:
    """Return None if `inputs.json` is missing or damaged."""
    try:
        inputs = decode_json(await job.host.read_file(job.directory.path / _INPUTS_FILE), JobInputs)
    except FileNotFoundError, FormatError:
        return None
    measured = {point.attempt for point in job.record.points}
    if any(
        attempt.number > inputs.verified_attempt and (attempt.number in measured or attempt.outcome == "succeeded")
        for attempt in job.record.attempts
        if attempt.outcome and not attempt.is_scoring
    ):
        return replace(inputs, problem=inputs.problem or "the inputs could not be compared after the attempt")
    return inputs


async def write_inputs(job: TrackedJob, inputs: JobInputs) -> None:
    await job.host.write_file(job.directory.path / _INPUTS_FILE, encode_json(inputs), mode=0o600)


def _digest_values(values: Mapping[str, object]) -> dict[str, InputDigest]:
    return {key: InputDigest(digest=compute_digest(value)) for key, value in values.items()}


def _digest_variables(plan: Plan, env: Mapping[str, str], referenced: Collection[str]) -> dict[str, InputDigest]:
    selected = select_variables(env, plan.policy.ignored_inputs, referenced)
    return _digest_values({f"variable {name}": value for name, value in selected.items()})


async def _scan_on_login_node(
    spec: JobSpec, env: Mapping[str, str], host: Host, known_trees: dict[str, InputDigest]
) -> ScanResult:
    cluster, now = ClusterConfig.from_data(spec.cluster), time.monotonic()
    for expired in [key for key, (expires_at, _) in _oversized_trees.items() if expires_at < now]:
        del _oversized_trees[expired]
    oversized = {key: entry for (ssh, key), (_, entry) in _oversized_trees.items() if ssh == cluster.ssh}
    request = _create_request(spec, cluster, env, oversized | known_trees)
    try:
        async with asyncio.timeout(_SCAN_TIMEOUT_S):
            result = await LoginNode(cluster, host, env).call_function(scan_files, request)
    except (ImageError, TimeoutError) as error:
        reason = error.what if isinstance(error, ImageError) else f"no result in {_SCAN_TIMEOUT_S:g} s"
        entries = {"the job's files": InputDigest(problem=f"cannot be compared ({reason})")}
        section = ScanSection(entries=entries, referenced_variables=())
        return ScanResult(deployment=section, benchmark=section, trees={})
    known_trees |= result.trees
    for key, entry in result.trees.items():
        if entry.is_oversized:
            _oversized_trees.setdefault((cluster.ssh, key), (time.monotonic() + _OVERSIZED_TTL_S, entry))
    return result


def _create_request(
    spec: JobSpec, cluster: ClusterConfig, env: Mapping[str, str], known_trees: dict[str, InputDigest]
) -> ScanRequest:
    def get_path(text: str) -> str:
        return resolve_path(expand_variables(text, env), spec.cwd)

    recipe = spec.resolved
    mounts = [text.partition(":")[0] for text in recipe.get("extra_mount", ())]
    stage_directory = recipe.get("model", {}).get("stage_dir")
    outputs = cluster.output_dir or (cluster.srtctl_root and str(Path(cluster.srtctl_root, "outputs")))
    daemon_home = None if cluster.ssh else str(paths.get_home_directory())
    return ScanRequest(
        plan=spec.plan,
        cwd=spec.cwd,
        env={**env, **cluster.env},
        program_directories=cluster.path,
        state_directories=tuple(
            filter(None, (cluster.jobs_dir, cluster.images_dir, cluster.cache_dir, outputs, daemon_home))
        ),
        declared_mounts=tuple(map(get_path, (*mounts, *recipe.get("container_mounts", ())))),
        stage_directory=stage_directory and get_path(stage_directory),
        known_trees=known_trees,
    )
