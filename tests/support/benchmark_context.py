"""A BenchmarkContext without Slurm: steps are local processes, and the test provides the server."""

import asyncio
import contextlib
import os
import sys
from dataclasses import dataclass, field

import httpx

from orchestrator.gpu.registry import DEFAULT_GPU_VENDOR
from orchestrator.model.attempt import AttemptSpec
from orchestrator.model.plan import BenchmarkPlan, BenchmarkPoint, ModelSpec, Plan, ServingPlan, Step, WorkerPlan
from orchestrator.model.policy import JobPolicy
from orchestrator.model.prepared import PreparedArtifacts
from orchestrator.model.site import SiteSettings
from orchestrator.supervisor.benchmark.benchmark_runner import BenchmarkRunner
from orchestrator.supervisor.deployment.metrics_scraper import ServerCounters


def build_command_point(script, *, reader="custom", **fields):
    """Return a point that runs the shell `script` in the log directory."""
    step = Step(name="benchmark", role="client", nodes=(0,), argv=("sh", "-c", script), log="benchmark.out")
    return BenchmarkPoint(**{"name": "custom", "step": step, "reader": reader, **fields})


def create_local_context(directory, points, *, url="http://127.0.0.1:1", roles=("agg",), params=None, **policy):
    plan = Plan(
        recipe="recipe.yaml",
        variant="base",
        name="test",
        nodes=1,
        gpus_per_node=8,
        sbatch=(),
        model=ModelSpec(source="model"),
        steps=(),
        workers=tuple(WorkerPlan(role=role, index=0, engine="mocker", steps=(), gpus=2) for role in roles),
        serving=ServingPlan(frontend="dynamo", url=url, frontend_urls=(url,), node=0, model_name="m", deadline_s=60),
        benchmark=BenchmarkPlan(type="sa-bench", node=0, points=tuple(points), params=params or {}),
        port_counts=(0,),
        policy=JobPolicy(**policy),
    )
    site = SiteSettings(python=sys.executable, runtime="none", cache_dir=str(directory / "cache"))
    spec = AttemptSpec(
        job="j1", attempt=1, plan=plan, prepared=PreparedArtifacts(model_revision="abc"), site=site, cwd=str(directory)
    )
    (directory / "logs").mkdir(exist_ok=True)
    return LocalContext(spec=spec, plan=plan, log_directory=directory / "logs")


@dataclass(kw_only=True)
class LocalContext:
    spec: AttemptSpec
    plan: Plan
    log_directory: object
    hosts: tuple = ("n01",)
    gpu_vendor: object = DEFAULT_GPU_VENDOR
    is_reused: bool = False
    compile_caches: tuple = ()
    results: list = field(default_factory=list)
    spans: list = field(default_factory=list)
    events: list = field(default_factory=list)
    chat_frames: dict = field(default_factory=dict)
    current: object = None
    disturbances: tuple = ()
    get_counters: object = ServerCounters
    """Returns the servers' counters."""
    client: object = None

    async def run_benchmark(self, **options):
        async with httpx.AsyncClient(trust_env=False) as self.client, BenchmarkRunner(self, **options) as runner:
            await runner.run_points()
        return self.results

    def get_final_results(self):
        return tuple(self.results)

    def emit_event(self, kind, message, **data):
        self.events.append((kind, message))

    def set_progress(self, current):
        self.current = current

    def add_span(self, kind, start, end):
        self.spans.append((kind, start, end))

    def record_results(self, *results):
        self.results.extend(results)

    def report_traffic(self, *, in_flight, received):
        pass

    async def verify_deployment(self, *, since):
        return self.disturbances

    async def read_counters(self):
        return self.get_counters()

    def get_http_client(self, url):
        return self.client

    async def measure_clock_offset_s(self, node):
        return 0.0

    async def read_gpu_power(self, node):
        return {}

    @contextlib.asynccontextmanager
    async def open_step(self, step, *, pipes=False):
        with (self.log_directory / step.log).open("ab") as log:
            process = await asyncio.create_subprocess_exec(
                *step.argv,
                stdin=asyncio.subprocess.PIPE if pipes else asyncio.subprocess.DEVNULL,
                stdout=asyncio.subprocess.PIPE if pipes else log,
                stderr=log,
                env={**os.environ, **step.env},
                cwd=self.log_directory,
            )
        try:
            yield process
        finally:
            with contextlib.suppress(ProcessLookupError):
                process.terminate()
            await process.wait()
