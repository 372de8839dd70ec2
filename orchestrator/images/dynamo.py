"""Resolves a Dynamo source to a commit, and builds the script that installs it in an image."""

import re
import shlex
import subprocess
from collections.abc import Mapping
from pathlib import Path

from orchestrator.images.errors import ImageError
from orchestrator.model.plan import DynamoInstallSpec
from orchestrator.model.records import replace
lazy from orchestrator.frontends.registry import list_inspection_specs
lazy from orchestrator.images.import_session import ImportSession

_UPSTREAM_URL = "https://github.com/ai-dynamo/dynamo.git"
_NVIDIA_INDEX = "https://pypi.nvidia.com"
_ABBREVIATED_COMMIT = re.compile(r"[0-9a-f]{7,40}")
_URL_CREDENTIALS = re.compile(r"(?<=://)[^/@\s]+@")
_PIP_INSTALL = 'python3 -m pip install --no-cache-dir --disable-pip-version-check --constraint "$constraints"'
# With these pinned, pip fails if Dynamo requires another version of one, instead of replacing it.
_PINNED_LIBRARIES = ("torch", "torchvision", "torchaudio", "triton", "flashinfer.*")
_WRITE_CONSTRAINTS = """
constraints=$(mktemp)
installed=$(python3 -m pip list --disable-pip-version-check --format=freeze)
grep -iE '^({pattern})==' <<<"$installed" >"$constraints" || true
"""

# Unless the image has Rust, it is installed in a temporary directory that is removed after the build.
_INSTALL_BUILD_TOOLS = """
build=$(mktemp -d -p /var/tmp)
if ! { command -v protoc && ldconfig -p | grep libclang; } >/dev/null; then
    apt-get update -qq
    DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends \\
        build-essential ca-certificates curl git libclang-dev protobuf-compiler
fi
if ! command -v cargo >/dev/null; then
    export RUSTUP_HOME=$build/rustup CARGO_HOME=$build/cargo PATH=$build/cargo/bin:$PATH
    curl --proto =https -sSf https://sh.rustup.rs | sh -s -- -y -q --no-modify-path --profile minimal
fi
export CARGO_TARGET_DIR=$build/target RUSTFLAGS="${RUSTFLAGS:-} --cfg tokio_unstable"
python3 -m pip uninstall -y ai-dynamo ai-dynamo-runtime
"""


def is_mutable_ref(source: DynamoInstallSpec) -> bool:
    return source.kind == "top_of_tree" or (source.kind == "rev" and not _ABBREVIATED_COMMIT.fullmatch(source.value))


def resolve_commit(source: DynamoInstallSpec, env: Mapping[str, str], http_version: str | None) -> DynamoInstallSpec:
    """Return `source` with its branch, tag or pull request replaced by the current commit."""
    name = "HEAD" if source.kind == "top_of_tree" else source.value
    url = source.git or _UPSTREAM_URL
    argv = [*_build_git_argv(http_version), "ls-remote", "--", url, name, f"{name}^{{}}"]
    where = _URL_CREDENTIALS.sub("", url)
    try:
        result = subprocess.run(
            argv, env={**env, "GIT_TERMINAL_PROMPT": "0"}, capture_output=True, text=True, timeout=30, check=False
        )
    except FileNotFoundError:
        raise ImageError("git is not installed", hint="Install it, or pin Dynamo to a version.") from None
    except subprocess.TimeoutExpired:
        raise ImageError("git ls-remote timed out", where=where, transient=True) from None
    if result.returncode:
        stderr = _URL_CREDENTIALS.sub("", " ".join(result.stderr.split()))
        raise ImageError(f"git ls-remote failed: {stderr}", where=where, transient=True)
    commits = {ref: commit for commit, ref in map(str.split, result.stdout.splitlines())}
    for ref in (name, f"refs/{name}", f"refs/tags/{name}", f"refs/heads/{name}"):
        # An annotated tag has its own object id; `^{}` dereferences it to the commit.
        if commit := commits.get(f"{ref}^{{}}") or commits.get(ref):
            return replace(source, kind="rev", value=commit)
    raise ImageError(
        f"has no branch, tag or ref named {name}", where=where, hint="Give a commit, a tag or refs/pull/NUMBER/head."
    )


def check_out_source(
    source: DynamoInstallSpec, directory: Path, session: ImportSession, http_version: str | None
) -> None:
    """Check out and patch `source`. This runs outside the container, to use the user's git credentials."""
    git = [*_build_git_argv(http_version), "-C", str(directory)]
    env = {"GIT_TERMINAL_PROMPT": "0"}
    directory.mkdir()
    session.run_program([*git, "init", "--quiet"])
    # A server can fetch a single commit only by its full hash.
    depth_options = ["--depth=1"] if len(source.value) == 40 else []
    refs = [source.value] if depth_options else ["+refs/heads/*:refs/remotes/origin/*"]
    session.run_program([*git, "fetch", "--quiet", *depth_options, "--", source.git or _UPSTREAM_URL, *refs], env=env)
    session.run_program([*git, "checkout", "--quiet", "--detach", source.value, "--"], env=env)
    for patch in source.patches:
        _replace_dependency(directory, patch)


def build_install_script(source: DynamoInstallSpec, checkout: str) -> str:
    """Return a bash script for the container. `checkout` is the source tree's path in the container."""
    if source.kind == "rev":
        lines = [
            _INSTALL_BUILD_TOOLS,
            f"{_PIP_INSTALL} {checkout}/lib/bindings/python",
            f"{_PIP_INSTALL} {checkout}",
            'rm -rf "$build"',
        ]
    else:
        packages = shlex.join(f"{name}=={source.value}" for name in ("ai-dynamo-runtime", "ai-dynamo"))
        lines = [f"{_PIP_INSTALL} {packages}"]
    # A setup script may install Python. The wheels are installed after it, in the job.
    guard = ["command -v python3 >/dev/null || exit 0"] if source.kind == "wheel" else []
    engines = (name for spec in list_inspection_specs() for name in spec.pinned_distributions)
    constraints = _WRITE_CONSTRAINTS.format(pattern="|".join((*_PINNED_LIBRARIES, *engines)))
    return "\n".join([*guard, constraints, *lines, 'rm "$constraints"', "python3 -c 'import dynamo.runtime'"])


def build_install_env(env: Mapping[str, str]) -> dict[str, str]:
    extra = env.get("DYNAMO_EXTRA_INDEX_URL") or env.get("PIP_EXTRA_INDEX_URL") or _NVIDIA_INDEX
    index = {"PIP_INDEX_URL": env["DYNAMO_INDEX_URL"]} if env.get("DYNAMO_INDEX_URL") else {}
    return {"PIP_BREAK_SYSTEM_PACKAGES": "1", "PIP_EXTRA_INDEX_URL": extra, **index}


def _replace_dependency(directory: Path, patch: str) -> None:
    """Replace the crate's line in every Cargo.toml with `patch`, which has the form `crate = spec`."""
    crate = patch.partition("=")[0].strip()
    line = re.compile(rf"^{re.escape(crate)}[ \t]*=.*$", re.MULTILINE)
    replacement_count = 0
    for manifest in directory.rglob("Cargo.toml"):
        text, count = line.subn(lambda _: patch, manifest.read_text())
        if count:
            manifest.write_text(text)
            replacement_count += count
    if not replacement_count:
        raise ImageError(f"no Cargo.toml of this Dynamo depends on {crate}", hint="Correct or remove that patch.")


def _build_git_argv(http_version: str | None) -> list[str]:
    return ["git", *(["-c", f"http.version={http_version}"] if http_version else [])]
