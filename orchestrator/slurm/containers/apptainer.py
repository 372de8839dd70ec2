"""The Apptainer runtime, on an image that is unpacked once for each node and job.

Apptainer could mount the squash file, but Slurm's SIGTERM also stops the FUSE helper, so the engine would lose its
files during shutdown. Each task writes to its own overlay. The changes of a setup script are in a further overlay,
which is written once and then shared read-only.
"""

import re
import shlex

from orchestrator.gpu.registry import DEFAULT_GPU_VENDOR, find_vendor_by_mask
from orchestrator.slurm.containers.runtime import (
    NAME_PREFIX,
    ContainerInvocation,
    ContainerRequest,
    build_removal_argv,
    format_mount,
)

EXEC_ARGUMENTS = ("exec", "--userns", "--no-eval", "--no-mount", "home,cwd,tmp")
"""A user namespace needs no setuid installation, and makes the image's files writable for the user."""
FAKEROOT_OPTIONS = ("--fakeroot", "--ignore-subuid", "--ignore-fakeroot-command")
"""For all users except root, for whom Apptainer rejects them. They map a single uid, so that the user owns new
files, and they omit the node's fakeroot library, which some images cannot load."""
DISABLE_APT_SANDBOX = "[ ! -d /etc/apt/apt.conf.d ] || echo 'APT::Sandbox::User root;' >/etc/apt/apt.conf.d/99one-user"
"""A shell command for the container. apt would download as a second user, which the namespace does not map."""
UNPACK_FUNCTION = """unpack() {
    output=$(unsquashfs -no-progress -no-xattrs -force ${3:+-offset $3} -d "$2" "$1" 2>&1 >/dev/null) && return
    [ $? = 2 ] && ! grep -qv "create_inode: could not create .* device\\|^$" <<<"$output" && return
    echo "FATAL:   cannot unpack $1:" $output >&2
    return 255
}"""
"""The Bash function `unpack IMAGE DIRECTORY [OFFSET]`. It ignores device files, which only root can create."""

_FATAL = re.compile(r"^FATAL: {2,}(.+)", re.MULTILINE)
_NOT_INSTALLED = re.compile(r"exec: apptainer: not found")
_DRIVER_LIBRARIES = "/.singularity.d/libs"

_TEMP_DIRECTORY = '"${APPTAINER_TMPDIR:-/tmp}"'
_JOB_DIRECTORY = f"{_TEMP_DIRECTORY}/{NAME_PREFIX}$SLURM_JOB_ID-apptainer-$UID-$SLURMD_NODENAME"
_SINGLE_CONTAINER_TAG = re.compile(r".+-[0-9a-f]{12}")
_UNPACK_ONCE = f"""
directory={_JOB_DIRECTORY}
mkdir -p -m 700 "$directory" && [ -O "$directory" ] && [ ! -L "$directory" ] ||
    {{ echo "FATAL:   $directory cannot be created, or belongs to another user" >&2; exit 255; }}
root=$directory/$root
{UNPACK_FUNCTION}
(flock 9; [ -d "$root" ] || {{ unpack "$image" "$root.new" $offset && mv "$root.new" "$root"; }}) 9>"$root.lock" ||
    exit
"""


def build_invocation(request: ContainerRequest) -> ContainerInvocation:
    options = [*EXEC_ARGUMENTS, "--pwd", request.workdir or request.image.workdir]
    for mount in request.mounts:
        options += ["--bind", format_mount(mount)]
    shell = ['mkdir -p "$HOME" 2>/dev/null']
    if request.uses_gpus and not request.site.fake_gpus:
        vendor = find_vendor_by_mask(request.site.visible_devices_env) or DEFAULT_GPU_VENDOR
        options.append(vendor.apptainer_option)
        # The image's or the recipe's LD_LIBRARY_PATH has replaced Apptainer's, which included the driver.
        shell.append(f'export LD_LIBRARY_PATH="${{LD_LIBRARY_PATH:+$LD_LIBRARY_PATH:}}{_DRIVER_LIBRARIES}"')

    arguments = [shlex.join(options), "--home /root" if request.uses_root_home else '--home "${HOME:-/root}"']
    overlay = '$(mktemp -d "$directory/overlay.XXXXXX")'
    if request.has_setup_script and request.name and not request.is_creator:
        arguments.append(f'--overlay "$directory/{request.name}:ro"')
    elif request.has_setup_script:
        arguments.append(f'$([ "$UID" = 0 ] || echo {shlex.join(FAKEROOT_OPTIONS)})')
        shell.append(DISABLE_APT_SANDBOX)
        overlay = f"$directory/{request.name}" if request.name else overlay
    host_script = [
        f"PATH={shlex.quote(':'.join([*request.site.path, '']))}$PATH",
        f"image={shlex.quote(request.image.path)} offset={request.image.offset or ''}",
        f"root=root.{request.image.digest.partition(':')[2][:32]}",
        _UNPACK_ONCE,
        f'overlay={overlay} && mkdir -p "$overlay/upper" "$overlay/work" || exit 255',
        f'exec apptainer --silent {" ".join(arguments)} --overlay "$overlay"'
        ' ${PMIX_SERVER_TMPDIR:+--bind "$PMIX_SERVER_TMPDIR"} "$root" "$@"',
    ]
    return ContainerInvocation(argv=("bash", "-c", "\n".join(host_script), "apptainer"), shell=tuple(shell))


def find_startup_error(status: int, log_tail: str) -> str | None:
    if status == 127 and _NOT_INSTALLED.search(log_tail):
        return "apptainer is not installed on the node"
    match = _FATAL.search(log_tail) if status == 255 else None
    return match[1].strip() if match else None


def build_cleanup_argv(tag: str) -> tuple[str, ...]:
    """The tag of a single container selects its overlay and those of tasks, which must have ended.

    Any other tag selects the job's whole directory, with the unpacked images.
    """
    # The kernel leaves an overlay's work directory with mode 000.
    remove_command = 'rm -rf "$name" || { chmod -R u+rwX "$name"; rm -rf "$name"; }'
    if _SINGLE_CONTAINER_TAG.fullmatch(tag):
        script = f'cd {_JOB_DIRECTORY} && for name in "{NAME_PREFIX}$1" overlay.*; do {remove_command}; done'
        return ("bash", "-c", script, "cleanup", tag)
    return build_removal_argv(
        tag.partition("-")[0],
        list_command=f'cd {_TEMP_DIRECTORY} && ls | grep -e "-apptainer-$UID-$SLURMD_NODENAME$"',
        remove_command=f"cd {_TEMP_DIRECTORY} && {{ {remove_command}; }} 2>/dev/null",
    )
