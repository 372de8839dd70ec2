"""Resolves the container-specific parts of a load for the load generator, which runs on the host."""

import asyncio
import inspect
from pathlib import PurePosixPath

import msgspec

from orchestrator.in_image import engine_encoding
from orchestrator.model.cause import Cause
from orchestrator.model.cause_codes import CauseCode
from orchestrator.model.codec import encode_json
from orchestrator.model.load import ChatFrame, LoadSpec
from orchestrator.model.plan import ContainerSpec, Step
from orchestrator.model.records import replace
from orchestrator.supervisor.benchmark.context import BenchmarkContext
from orchestrator.supervisor.common.attempt_error import AttemptError

BENCHMARK_LOG = "benchmark.out"


def _translate_path(path: str, directories: dict[str, str]) -> str:
    """Return `path` with its longest ancestor among the keys of `directories` replaced by that key's value."""
    ancestors = [directory for directory in directories if PurePosixPath(path).is_relative_to(directory)]
    if not ancestors:
        return path
    ancestor = max(ancestors, key=len)
    return str(directories[ancestor] / PurePosixPath(path).relative_to(ancestor))


def resolve_dataset_path(load: LoadSpec, container: ContainerSpec | None, cwd: str) -> LoadSpec:
    if not load.dataset_path:
        return load
    mounts = {mount.target: mount.source for mount in container.mounts} if container else {}
    return replace(load, dataset_path=str(PurePosixPath(cwd, _translate_path(load.dataset_path, mounts))))


async def get_chat_frame(context: BenchmarkContext, load: LoadSpec) -> ChatFrame | None:
    """Return the engine's chat encoding for `load.custom_tokenizer`, or None if the load does not need it."""
    if not load.needs_engine_encoding:
        return None
    benchmark = context.plan.benchmark
    mounts = benchmark.container.mounts if benchmark.container else ()
    model = _translate_path(load.tokenizer, {mount.source: mount.target for mount in mounts})
    step = Step(
        name="chat-encoding",
        role="client",
        nodes=(benchmark.node,),
        argv=("python3", "-c", inspect.getsource(engine_encoding), str(load.custom_tokenizer), model),
        log=BENCHMARK_LOG,
        env=benchmark.params.get("env", {}),
        container=benchmark.container,
        lifetime="task",
    )
    # Cache the result: importing an engine takes many seconds, in which a reused deployment would be idle.
    image = step.container and context.spec.prepared.images.get(step.container.image)
    key = encode_json((step.argv, step.env, image))
    if key not in context.chat_frames:
        context.chat_frames[key] = await _run_encoding_step(context, step, load)
    return context.chat_frames[key]


async def _run_encoding_step(context: BenchmarkContext, step: Step, load: LoadSpec) -> ChatFrame:
    timeout_s = context.plan.policy.silence_s
    async with context.open_step(step, pipes=True) as process:
        try:
            output, _ = await asyncio.wait_for(process.communicate(), timeout_s)
        except TimeoutError:
            cause = f"custom_tokenizer {load.custom_tokenizer} did not load within {timeout_s:g} s"
            advice = f"Read {BENCHMARK_LOG}. policy.silence_s sets the timeout."
            raise AttemptError(
                Cause(code=CauseCode.CLIENT_TIMEOUT, cause=cause, advice=advice, step=step.name, role=step.role)
            ) from None
    frames = [line for line in output.splitlines() if line.startswith(b'{"before"')]
    if not frames:
        raise AttemptError(
            Cause(
                code=CauseCode.STEP_EXITED,
                cause=f"custom_tokenizer {load.custom_tokenizer} does not work in the engine's image",
                advice="Use the tokenizer of the engine in that image, or set use_chat_template: false.",
                family="configuration",
                step=step.name,
                role=step.role,
                shared="recipe",
            )
        )
    return msgspec.json.decode(frames[-1], type=ChatFrame)
