"""On the login node: computes the digests of the files that a plan reads."""

import os
from collections.abc import Iterable, Mapping

from msgspec import Struct

from orchestrator.daemon.inputs.discovery import InputDiscovery, get_host_path, is_node_local_path
from orchestrator.daemon.inputs.records import InputDigest, compute_digest
from orchestrator.daemon.inputs.trees import TreeScanSpec, compute_tree_digest, has_source_files, is_generated_name
from orchestrator.daemon.inputs.variables import is_ignored, select_variables
from orchestrator.model.plan import ContainerMount, Plan, Step
from orchestrator.model.records import replace


class ScanRequest(Struct, frozen=True, kw_only=True):
    plan: Plan
    cwd: str
    env: dict[str, str]
    """The environment that every step inherits."""
    program_directories: tuple[str, ...]
    state_directories: tuple[str, ...]
    declared_mounts: tuple[str, ...]
    """The sources of the recipe's mounts. A plan without containers has no other record of them."""
    stage_directory: str | None
    known_trees: dict[str, InputDigest]
    """Results to use instead of a scan, by the digest of their `Tree`."""


class ScanSection(Struct, frozen=True, kw_only=True):
    entries: dict[str, InputDigest]
    referenced_variables: tuple[str, ...]


class ScanResult(Struct, frozen=True, kw_only=True):
    deployment: ScanSection
    benchmark: ScanSection
    trees: dict[str, InputDigest]
    """For `known_trees` of a later request."""


def list_datasets(plan: Plan, cwd: str) -> set[str]:
    """Return the host paths of the data sets that the load generator reads, outside the container."""
    mounts = plan.benchmark.container.mounts if plan.benchmark.container else ()
    paths = {point.load.dataset_path for point in plan.benchmark.points if point.load}
    return {
        (os.path.isabs(path) and get_host_path(path, mounts)) or os.path.normpath(os.path.join(cwd, path))
        for path in paths
        if path
    }


def scan_files(request: ScanRequest, _: Mapping[str, str]) -> ScanResult:
    plan = request.plan
    deployment = _discover_paths(request, plan.steps)
    point_steps = (point.step for point in plan.benchmark.points if point.step)
    benchmark = _discover_paths(request, (*point_steps, *plan.benchmark.real_steps))
    if plan.model and not plan.model.source.startswith("hf:"):
        deployment.add_required_path(plan.model.source)
    for path in filter(os.path.exists, () if plan.images else request.declared_mounts):
        deployment.add_mount(ContainerMount(source=path, target=path))
    for path in list_datasets(plan, request.cwd):
        benchmark.add_required_path(path)
    output_paths = deployment.output_paths | benchmark.output_paths
    trees: dict[str, InputDigest] = {}
    deployment_section = _scan_section(request, deployment, output_paths, trees)
    benchmark_section = _scan_section(request, benchmark, output_paths, trees)
    # `--request-log a.jsonl` and `[ -f a.jsonl ] || generate > a.jsonl` may only read the file. It goes
    # into the benchmark's section, since an output must not change the deployment's fingerprint.
    for path in filter(os.path.isfile, output_paths):
        is_skipped = is_ignored(path, plan.policy.ignored_inputs) or is_node_local_path(path)
        is_skipped |= is_generated_name(os.path.basename(path))
        if not is_skipped and path not in benchmark_section.entries | deployment_section.entries:
            benchmark_section.entries[path] = replace(compute_tree_digest(TreeScanSpec(path=path)), may_be_output=True)
    return ScanResult(deployment=deployment_section, benchmark=benchmark_section, trees=trees)


def _discover_paths(request: ScanRequest, steps: Iterable[Step]) -> InputDiscovery:
    selected = select_variables(request.env, request.plan.policy.ignored_inputs)
    discovery = InputDiscovery(request.env | {"PWD": request.cwd}, selected, request.program_directories)
    for step in steps:
        discovery.add_step(step, request.plan.files)
    return discovery


def _scan_section(
    request: ScanRequest, discovery: InputDiscovery, output_paths: set[str], trees: dict[str, InputDigest]
) -> ScanSection:
    ignored, entries = request.plan.policy.ignored_inputs, {}
    for path, source in discovery.sources.items():
        is_output = path in output_paths and not has_source_files(path)
        is_staged = request.stage_directory and f"{path}/".startswith(f"{request.stage_directory}/")
        is_written = is_output or is_staged or path in request.state_directories
        if is_ignored(path, ignored) or (is_written and not source.is_required):
            continue
        tree = TreeScanSpec(
            path=path,
            has_outputs=source.has_outputs,
            by_content=source.by_content,
            output_paths=tuple(sorted(output for output in output_paths if output.startswith(f"{path}/"))),
            state_directories=request.state_directories,
            ignored=ignored,
        )
        if (key := compute_digest(tree)) not in trees:
            trees[key] = request.known_trees.get(key) or compute_tree_digest(tree)
        entries[path] = trees[key]
    for directory in discovery.site_packages:
        if not is_ignored(directory, ignored):
            distributions = sorted(name for name in os.listdir(directory) if name.endswith(".dist-info"))
            entries[f"the package list of {directory}"] = InputDigest(digest=compute_digest(distributions))
    return ScanSection(entries=entries, referenced_variables=tuple(discovery.words & request.env.keys()))
