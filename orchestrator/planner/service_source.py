"""Clones and builds a service's `source`."""

import posixpath
import shlex

from orchestrator.config.services import ServiceSource
from orchestrator.engines.context import ExecutionContext
from orchestrator.model import placeholders
from orchestrator.model.plan import Step
from orchestrator.model.records import replace
from orchestrator.planner.service_context import ServiceContext

_CLONE_TIMEOUT_S = 1800.0
# A plain clone has branches and tags. A pull request's ref, or a commit outside them, must be fetched.
_CLONE_SCRIPT = """\
git clone --quiet --filter=blob:none --no-checkout -- "$1" "$2"
cd "$2"
commit=$(git rev-parse --verify --quiet --end-of-options "$3^{commit}") || {
  git fetch --quiet --end-of-options origin "$3"
  commit=FETCH_HEAD
}
git checkout --quiet --detach "$commit"
git --no-pager log -1 --format='Checked out %H'
"""


def add_source_steps(step: Step, source: ServiceSource, context: ServiceContext) -> Step:
    """Add the tasks that clone and build `source`, and return `step`, run from the clone after them.

    The tasks wait for no other service, so they overlap with the loading of the weights.
    """
    builder, service = context.builder, context.service
    checkout = f"services/{service.name}/src"
    arguments = (source.git, f"{placeholders.LOGS}/{checkout}", source.sha or source.rev)
    clone = Step(
        name=f"{step.name}-clone",
        role="service-build",
        nodes=step.nodes,
        argv=("bash", "-ec", _CLONE_SCRIPT, "clone", *arguments),
        env={
            "GIT_TERMINAL_PROMPT": "0",
            "GIT_CONFIG_COUNT": "1",
            "GIT_CONFIG_KEY_0": "http.version",
            "GIT_CONFIG_VALUE_0": builder.inputs.cluster.git_http_version or "HTTP/1.1",
        },
        log=f"service_{service.name}.clone.out",
        after=context.prerequisites.setup_steps,
        lifetime="task",
        timeout_s=_CLONE_TIMEOUT_S,
    )
    last_task = builder.add_step(clone, ExecutionContext())
    directory = posixpath.normpath(f"{context.execution.log_directory}/{checkout}/{source.path or ''}")
    change_directory = f"cd {shlex.quote(directory)} || exit"
    if service.build_command:
        build = replace(
            clone,
            name=f"{step.name}-build",
            argv=service.build_command,
            env=step.env,
            log=f"service_{service.name}.build.out",
            srun_options=step.srun_options,
            preamble=(change_directory,),
            after=(last_task,),
            timeout_s=service.build_timeout_seconds,
        )
        last_task = builder.add_step(build, context.execution)
    return replace(step, preamble=(change_directory, *step.preamble), after=(*step.after, last_task))
