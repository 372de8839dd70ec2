"""The interface of a container runtime."""

from typing import Protocol

from msgspec import Struct, field

from orchestrator.model.errors import SlurmserveError
from orchestrator.model.plan import ContainerMount
from orchestrator.model.prepared import PreparedImage
from orchestrator.model.site import SiteSettings

NAME_PREFIX = "slurmserve-"
"""The prefix of all container names. The id of the Slurm job follows it."""

# A step's container under Pyxis, an importer's under enroot, or a job's directory under Apptainer.
_CONTAINER_NAME_PATTERN = (
    f"^(pyxis_([0-9]+_)?)?{NAME_PREFIX}[0-9]+-((.+-)?([0-9a-f]{{12}}|[0-9a-f]{{32}})|apptainer-.+)$"
)


class ContainerError(SlurmserveError):
    code = "container"


class ContainerRequest(Struct, frozen=True, kw_only=True):
    """A container to start."""

    site: SiteSettings
    image: PreparedImage
    mounts: tuple[ContainerMount, ...]
    workdir: str | None
    name: str | None
    """Requests with the same name share a filesystem on their node. None gives a private container."""
    is_creator: bool
    """This request creates the named filesystem, and finishes before its other users start."""
    has_setup_script: bool
    """A setup script runs, or has run, in this filesystem."""
    uses_root_home: bool
    """The command's home directory is /root, where the image's build and setup scripts leave their caches."""
    uses_gpus: bool
    env: dict[str, str]


class ContainerInvocation(Struct, frozen=True, kw_only=True):
    """The options, command prefix and environment that run a command in a container."""

    srun_options: tuple[str, ...] = ()
    argv: tuple[str, ...] = ()
    """The prefix of the command."""
    env: dict[str, str] = field(default_factory=dict)
    """Variables for the runtime itself."""
    shell: tuple[str, ...] = ()
    """Commands for the shell in the container, run after the step's variables are set."""


class ContainerRuntime(Protocol):
    def build_invocation(self, request: ContainerRequest) -> ContainerInvocation: ...

    def find_startup_error(self, status: int, log_tail: str) -> str | None:
        """Return the runtime's error message if the container failed to start, else None."""

    def build_cleanup_argv(self, tag: str) -> tuple[str, ...]:
        """Return the command that removes a node's containers with `tag`."""


def format_mount(mount: ContainerMount) -> str:
    """Return `SOURCE:TARGET[:ro]`, which both runtimes accept."""
    for path in (mount.source, mount.target):
        if not set(path).isdisjoint(",:\n"):
            raise ContainerError(
                "a mounted path cannot contain a comma, a colon or a line break",
                where=path,
                hint="Mount it through a symlink whose name has none of these.",
            )
    return f"{mount.source}:{mount.target}{':ro' if mount.read_only else ''}"


def build_removal_argv(tag: str, *, list_command: str, remove_command: str) -> tuple[str, ...]:
    """Return a command that runs `remove_command`, in parallel, for each `$name` of `list_command` that has `tag`.

    A node that lost power still has its containers, so those of ended jobs are removed too. The command ignores
    SIGTERM, which Slurm sends to every process of a cancelled job, so that it can run until SIGKILL.
    """
    script = f"""
trap '' TERM
removals=()
for name in $({list_command}); do
    [[ $name =~ {_CONTAINER_NAME_PATTERN} ]] || continue
    tag=${{name#*{NAME_PREFIX}}}
    if [[ $tag- != "$1"-* ]]; then
        case $(squeue -h -o %i -j "${{tag%%-*}}" 2>&1) in ""|*"Invalid job id"*) ;; *) continue ;; esac
    fi
    ({remove_command}) &
    removals+=($!)
done
status=0
for pid in "${{removals[@]}}"; do wait "$pid" || status=1; done
exit $status
"""
    return ("bash", "-c", script, "cleanup", tag)
