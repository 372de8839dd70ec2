"""Runs workers under the torch profiler or Nsight Systems."""

import shlex
from collections.abc import Iterable

from orchestrator.config import observability
from orchestrator.engines.arguments import Flags, format_flags
from orchestrator.engines.base import EnginePlugin
from orchestrator.engines.errors import PlanError
from orchestrator.engines.registry import ENGINES
from orchestrator.engines.sidecar import format_sidecar_name
from orchestrator.engines.specs import ProfilerSettings, ProfilerWindow
from orchestrator.model import placeholders
from orchestrator.model.instruments import ProfileCapture, ProfilingSpec
from orchestrator.model.plan import Step
from orchestrator.model.records import replace
from orchestrator.planner.builder import PlanBuilder
from orchestrator.planner.inputs import PlanInputs
from orchestrator.planner.phases import DeploymentPlan

_PHASE_KEYS = {"prefill": "prefill", "decode": "decode", "agg": "aggregated"}
# Dynamo 1.3 moved its workers' routes, and an image's version is often unknown.
_DYNAMO_ROUTES = ("/engine/control", "/engine")
_DIRECTORY_VARIABLE = "SLURMSERVE_PROFILE_DIRECTORY"


def add_profilers(
    builder: PlanBuilder, deployment: DeploymentPlan, config: observability.ProfilingConfig
) -> ProfilingSpec | None:
    """Change the profiled workers' steps in `builder`."""
    if config.type == "none":
        return None
    if config.type == "nsys-time" and (config.delay_secs is None or config.duration_secs is None):
        raise PlanError(
            "nsys-time has no span to capture", at=("profiling",), hint="Give delay_secs and duration_secs."
        )
    if "benchmark_duration_secs" in config.given and builder.inputs.recipe.benchmark.type != "custom":
        builder.add_warning(
            "`profiling.benchmark_duration_secs` has no effect: only a custom command is told of it",
            ("profiling", "benchmark_duration_secs"),
        )
    captures = []
    for worker in deployment.workers:
        engine = ENGINES[worker.engine]
        if config.type not in (supported_types := engine.profiler.supported_types):
            raise PlanError(
                f"{engine.display_name} has no {config.type} profiler",
                at=("profiling", "type"),
                hint=f"Use {supported_types[0]}.",
            )
        phase = _get_phase(config, worker.role)
        if phase.capture_scope == "all" or worker.index == phase.worker_index:
            # A sidecar has no GPUs.
            steps = [builder.steps[name] for name in worker.steps if builder.steps[name].gpus]
            captures += [_profile_step(builder, config, phase, engine, step) for step in steps]
    # A worker with an error has no process to capture.
    if not any(captures) and not builder.collector.errors:
        raise PlanError("no worker would be profiled", at=("profiling",), hint="Check `worker_index`.")
    return ProfilingSpec(type=config.type, captures=tuple(filter(None, captures)))


def build_client_env(builder: PlanBuilder, config: observability.ProfilingConfig, log_directory: str) -> dict[str, str]:
    """Return srt-slurm's variables that describe the capture to a benchmark command."""
    directory = f"{log_directory}/profiles"
    env = _build_common_env(config, _PHASE_KEYS, directory) | {
        "PROFILE_OUTPUT_DIR": directory,
        "SRTCTL_PROFILE_CONTROL_PREFIX": _DYNAMO_ROUTES[0] if builder.inputs.uses_dynamo else "",
    }
    for role in _PHASE_KEYS:
        steps = (step for step in builder.steps.values() if step.role == role and _DIRECTORY_VARIABLE in step.env)
        if servers := [(step.nodes[0], url) for step in steps if (url := _get_control_url(builder, step))]:
            env[f"PROFILE_{role.upper()}_ENDPOINTS"] = ",".join(url.removeprefix("http://") for _, url in servers)
            env[f"PROFILE_{role.upper()}_IPS"] = ",".join(placeholders.format_ip(node) for node, _ in servers)
    return env


def _build_common_env(config: observability.ProfilingConfig, roles: Iterable[str], directory: str) -> dict[str, str]:
    env = {"PROFILE_TYPE": str(config.type)}
    for role in roles:
        if phase := getattr(config, _PHASE_KEYS[role]):
            steps = {"START": phase.start_step, "STOP": phase.stop_step}
            env |= {f"PROFILE_{role.upper()}_{name}_STEP": str(n) for name, n in steps.items() if n is not None}
    if config.type == "torch":
        env["SGLANG_TORCH_PROFILER_DIR"] = directory
    elif config.type == "nsys-time":
        env["PROFILE_BENCHMARK_DURATION_SECS"] = str(config.benchmark_duration_secs)
    return env


def _get_control_url(builder: PlanBuilder, step: Step) -> str | None:
    return builder.steps.get(format_sidecar_name(step.name), step).url


def _get_phase(config: observability.ProfilingConfig, role: str) -> observability.ProfilingPhase:
    key = _PHASE_KEYS[role]
    phase: observability.ProfilingPhase = getattr(config, key) or observability.ProfilingPhase()
    has_range = phase.start_step is not None and (phase.stop_step or 0) > phase.start_step
    if config.type != "nsys-time" and not has_range:
        raise PlanError(
            f"{config.type} has no steps of the {key} workers to capture",
            at=("profiling", key),
            hint=f"Give profiling.{key} a start_step, and a larger stop_step.",
        )
    return phase


def _profile_step(
    builder: PlanBuilder,
    config: observability.ProfilingConfig,
    phase: observability.ProfilingPhase,
    engine: EnginePlugin,
    step: Step,
) -> ProfileCapture | None:
    """Replace `step` in `builder`. Return None if the supervisor has nothing to start or collect for it."""
    subdirectory = f"profiles/{step.role}"
    directory = f"{'/logs' if step.container else placeholders.LOGS}/{subdirectory}"
    env = _build_common_env(config, (step.role,), directory) | {"PROFILING_MODE": step.role}
    argv, preamble, file_pattern = step.argv, step.preamble, ""
    if config.type == "torch":
        # The leader starts the profiler on all ranks of a worker.
        directory, file_pattern = f"{directory}/w{step.worker}", f"{subdirectory}/w{step.worker}/**/*.json*"
    elif phase.capture_scope == "all" or step.mpi or step.rank == phase.worker_rank:
        stem = f"{placeholders.format_host(step.nodes[0])}_{step.role}_w{step.worker}_profile_rank"
        stem += "" if step.mpi else str(step.rank)
        output_path = f"{directory}/{stem}{'%q{SLURM_PROCID}' if step.mpi else ''}"
        argv = (*_build_nsys_command(builder.inputs, config, engine, output_path), *argv)
        file_pattern = f"{subdirectory}/{stem}*.nsys-rep"
        if config.nsys_library_paths:
            paths = shlex.quote(":".join(config.nsys_library_paths))
            preamble += (f'export LD_LIBRARY_PATH={paths}"${{LD_LIBRARY_PATH:+:$LD_LIBRARY_PATH}}"',)
    settings = ProfilerSettings()
    if config.type != "nsys-time":
        settings = engine.configure_profiler(
            ProfilerWindow(
                type=config.type,
                start_step=phase.start_step or 0,
                stop_step=phase.stop_step or 0,
                output_directory=directory,
                argv=argv,
            )
        )
    builder.steps[step.name] = replace(
        step,
        argv=argv + settings.extra_argv,
        # The directory is passed in a variable, because a path that is bound later cannot be shell-quoted.
        env=env | settings.env | {_DIRECTORY_VARIABLE: directory} | step.env,
        preamble=(*preamble, f'mkdir -p "${_DIRECTORY_VARIABLE}"'),
    )
    control_url = _get_control_url(builder, step)
    if settings.start_request is not None and control_url is not None:
        urls = tuple(f"{control_url}{route}" for route in (_DYNAMO_ROUTES if builder.inputs.uses_dynamo else ("",)))
        return ProfileCapture(step=step.name, files=file_pattern, urls=urls, body=settings.start_request)
    if file_pattern and config.type != "torch":
        return ProfileCapture(step=step.name, files=file_pattern, urls=(), body={})
    return None


def _build_nsys_command(
    inputs: PlanInputs, config: observability.ProfilingConfig, engine: EnginePlugin, output_path: str
) -> list[str]:
    traces_forks = config.trace_fork_before_exec
    if traces_forks is None:
        traces_forks = inputs.uses_dynamo and engine.profiler.forks_under_dynamo
    extra_traces = () if "nsys_trace" in config.given else engine.profiler.extra_nsys_traces
    flags: Flags = {
        "trace": ",".join((config.nsys_trace, *extra_traces)),
        "cuda-graph-trace": "node",
        "sample": engine.profiler.nsys_sample,
        "trace-fork-before-exec": "true" if traces_forks else None,
        "force-overwrite": "true",
        # By default nsys kills its target when the capture ends, but the points continue after that.
        "kill": "none",
        "wait": "all",
    }
    if config.type == "nsys-time":
        flags |= {"delay": config.delay_secs, "duration": config.duration_secs}
    else:
        flags |= {"capture-range": "cudaProfilerApi", "capture-range-end": config.capture_range_end}
    program = inputs.request.env.get("SRTCTL_NSYS_BIN", "nsys")
    return [program, "profile", *format_flags(flags), *config.extra_nsys_args, "--output", output_path]
