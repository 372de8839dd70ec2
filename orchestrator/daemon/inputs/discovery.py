"""On the login node: finds the files and directories that a job's steps can read."""

import glob
import json
import os
import re
import shlex
from collections.abc import Collection, Iterable, Mapping
from contextlib import suppress
from pathlib import Path
from typing import Literal
from urllib.parse import unquote

from msgspec import Struct

from orchestrator.daemon.inputs.commands import is_output_option, parse_references, remove_output_settings
from orchestrator.daemon.inputs.trees import has_source_files, is_cache_name, is_generated_name, is_output_name
from orchestrator.daemon.inputs.variables import is_session_variable
from orchestrator.frontends.registry import list_inspection_specs
from orchestrator.model import placeholders
from orchestrator.model.plan import ContainerMount, ContainerSpec, Step

_ENGINE_PACKAGES = tuple(dict.fromkeys(spec.package for spec in list_inspection_specs()))
_ENGINE_DISTRIBUTIONS = tuple(spec.distribution.replace("-", "_") for spec in list_inspection_specs())
# The login node's copy of these may differ from a compute node's.
_NODE_LOCAL_PATH = re.compile(r"/(?:dev|proc|sys|run|var/run|var/log)(?:/.*)?|/(?:var/)?tmp")
_SYSTEM_PATH = re.compile(r"/(?:usr|bin|sbin|lib|lib64|etc)(?:/.*)?|/(?:var|opt|home|mnt)?")
_MAX_SCRIPT_BYTES = 1 << 20
_SCRIPT_SUFFIXES = (".py", ".sh", ".bash", ".env")
# A file with one of these may name other inputs. A larger one is data.
_CONFIGURATION_SUFFIXES = frozenset(
    ("", ".yaml", ".yml", ".json", ".toml", ".ini", ".cfg", ".conf", ".inc", ".rc", ".list", ".txt")
)
_MAX_CONFIGURATION_BYTES = 64 << 10

_DirectoryRule = Literal["inherited", "never", "unless-output-name", "always"]
"""Whether a word that names a directory makes it an input.

`inherited` is `never` for a variable that no command names. A configuration file in it is not searched either.
"""


class InputSource(Struct, frozen=True, kw_only=True):
    """How a path is compared."""

    has_outputs: bool = False
    by_content: bool = True
    is_required: bool = False
    """It is an input whatever its name, and must be visible on the login node."""


class _StepFilesystemView(Struct, frozen=True, kw_only=True):
    """The filesystem as one step sees it."""

    mounts: tuple[ContainerMount, ...] | None
    """None outside a container."""
    directories: tuple[str, ...]
    """The base directories for relative paths."""
    programs: tuple[str, ...]
    """The directories of PATH."""


def is_node_local_path(path: str) -> bool:
    return _NODE_LOCAL_PATH.fullmatch(path) is not None


def get_host_path(path: str, mounts: Iterable[ContainerMount] | None) -> str | None:
    """Map an absolute path in a container to the host. Return None if no readable mount contains it."""
    path = os.path.normpath("/" + path.lstrip("/"))
    if mounts is None:
        return path
    for mount in sorted(mounts, key=lambda mount: -len(mount.target)):
        target = mount.target.rstrip("/")
        if path == target or path.startswith(f"{target}/"):
            is_readable = _is_shared_mount(mount)
            return os.path.normpath(mount.source + path.removeprefix(target)) if is_readable else None
    return None


def _is_shared_mount(mount: ContainerMount) -> bool:
    """False for the logs directory, and for the model, which is compared at its source."""
    return not placeholders.PATTERN.search(mount.source + mount.target) and mount.source.startswith("/")


class InputDiscovery:
    """Collects the paths of a group of steps. Scripts are read for the paths and modules that they name."""

    def __init__(
        self, env: Mapping[str, str], selected_names: Collection[str], program_directories: tuple[str, ...]
    ) -> None:
        """`env` is the inherited environment, with PWD. Its variables in `selected_names` may name inputs."""
        self.sources: dict[str, InputSource] = {}
        self.output_paths: set[str] = set()
        self.words: set[str] = set()
        """Every word of the commands and scripts, among them the names of the variables that they read."""
        self.site_packages: set[str] = set()
        self._env = env
        self._selected_names = selected_names
        self._cwd = env["PWD"]
        self._roots = (self._cwd, env.get("HOME"))
        self._program_directories = program_directories
        self._visited: set[tuple[str, _StepFilesystemView, bool]] = set()
        self._listings: dict[str, frozenset[str]] = {}

    def add_required_path(self, path: str) -> None:
        self.sources[os.path.normpath(path)] = InputSource(is_required=True)

    def add_mount(self, mount: ContainerMount) -> None:
        path = os.path.normpath(mount.source)
        if not _is_shared_mount(mount) or is_node_local_path(path):
            return
        is_skipped = is_cache_name if mount.read_only else is_output_name
        if any(is_skipped(os.path.basename(side.rstrip("/"))) for side in (path, mount.target)):
            if not (os.path.isfile(path) or has_source_files(path)):
                return
        elif _SYSTEM_PATH.fullmatch(path) and not os.path.exists(path):
            return
        self.sources.setdefault(path, InputSource(has_outputs=not mount.read_only))

    def add_step(self, step: Step, files: Mapping[str, str]) -> None:
        """`files` are the plan's generated configuration files, by name."""
        step_env, view = step.all_env, self._create_view(step)
        env = {**self._env, **step_env}
        command = shlex.join(step.argv)
        texts = [*step.preamble, command, *(word for word in step.argv if " " in word or "\n" in word)]
        texts += [text for name, text in files.items() if name in command or name in str(step_env)]
        if step.container:
            for mount in step.container.mounts:
                self.add_mount(mount)
            texts += _list_setup_scripts(step.container)
        elif step.worker is not None:
            # `python -m` searches the working directory first.
            texts.append(f"import {', '.join(_ENGINE_PACKAGES)}")
        for name, value in env.items():
            if name in step_env or name in self._selected_names:
                self._add_variable(name, value, view, env, is_explicit=name in step_env)
        for text in texts:
            self._add_text(text, view, env)

    def _create_view(self, step: Step) -> _StepFilesystemView:
        if step.container:
            workdir = step.srun_options.get("container-workdir") or step.container.workdir
            return _StepFilesystemView(mounts=step.container.mounts, directories=(workdir or self._cwd,), programs=())
        search_path = (step.env.get("PATH") or self._env.get("PATH", "")).split(":")
        programs = (path for path in (*self._program_directories, *search_path) if path.startswith("/"))
        return _StepFilesystemView(mounts=None, directories=(self._cwd,), programs=tuple(dict.fromkeys(programs)))

    def _add_variable(
        self, name: str, value: str, view: _StepFilesystemView, env: Mapping[str, str], *, is_explicit: bool
    ) -> None:
        """A directory counts only when `is_explicit`: the recipe sets the variable, or a script names it."""
        if name == "PYTHONPATH":
            self._add_import_directories(value.split(":"), view)
        elif name == "LD_LIBRARY_PATH":
            for path in self._resolve_paths(filter(os.path.isabs, value.split(":")), view):
                if os.path.isdir(path) and not _SYSTEM_PATH.fullmatch(path):
                    self.sources.setdefault(path, InputSource(has_outputs=True, by_content=False))
        elif is_output_option(name):
            self.output_paths.update(self._resolve_paths([value], view))
        elif name not in ("PATH", "SLURM_CONF") and (is_explicit or "/" in value or "." in value):
            for word in {value, *re.findall(r"""(?<![\w.])/[^\s"':,]+""", value)}:
                self._add_word(word, view, env, "always" if is_explicit else "inherited")

    def _add_import_directories(self, directories: Iterable[str], view: _StepFilesystemView) -> None:
        for path in self._resolve_paths(filter(None, directories), view):
            if os.path.exists(path) and not is_node_local_path(path):
                self.sources[path] = InputSource(has_outputs=True, is_required=True)

    def _add_text(self, text: str, view: _StepFilesystemView, env: Mapping[str, str]) -> None:
        references = parse_references(text, env)
        self.words |= references.words
        added = (
            os.path.normpath(os.path.join(view.directories[0], self._expand_home(path)))
            for path in sorted(references.working_directories)
        )
        directories = tuple(dict.fromkeys((*view.directories, *added)))
        view = _StepFilesystemView(mounts=view.mounts, directories=directories, programs=view.programs)
        self.output_paths.update(self._resolve_paths(references.outputs, view))
        self._add_import_directories(references.import_directories, view)
        for word in references.words - references.outputs:
            if word in env and not is_session_variable(word):
                self._add_variable(word, env[word], view, env, is_explicit=True)
            if word in references.arguments:
                self._add_word(word, view, env, "always")
            else:
                is_path = "/" in word or word in references.quoted_words
                self._add_word(word, view, env, "unless-output-name" if is_path else "never")
        for pattern in references.patterns:
            self._add_pattern(pattern, view, env)
        for module in references.modules:
            name = module.lstrip(".").partition(".")[0]
            self._add_word(f"{name}.py", view, env, "never")
            for path in self._resolve_paths([name] if name else [], view):
                module_path = os.path.join(os.path.dirname(path), *filter(None, module.split(".")))
                if has_source_files(path) or has_source_files(module_path):
                    self.sources[path] = InputSource(has_outputs=True, is_required=True)

    def _add_pattern(self, pattern: str, view: _StepFilesystemView, env: Mapping[str, str]) -> None:
        """Adds the files that match. In a container they lie in a mount, which is compared as a whole."""
        parent, name = os.path.split(self._expand_home(pattern))
        stem = os.path.splitext(name)[0].replace("*", "").strip("._-")
        if view.mounts is not None or is_output_name(stem) or is_output_name(os.path.basename(parent)):
            return
        for directory in view.directories:
            for candidate in {os.path.join(parent, name), os.path.join(parent.lstrip("/"), name)}:
                # `*/*.json` from the root would search the whole filesystem.
                if candidate.startswith("/*"):
                    continue
                for match in glob.iglob(candidate, root_dir=directory):
                    path = os.path.normpath(os.path.join(directory, match))
                    if os.path.dirname(path) not in self.output_paths and not is_generated_name(match):
                        self._add_word(path, view, env, "never")

    def _add_word(self, word: str, view: _StepFilesystemView, env: Mapping[str, str], rule: _DirectoryRule) -> None:
        if not word.strip("./"):
            return
        word = self._expand_home(word)
        # `$(dirname "$0")/lib.sh` leaves the word `/lib.sh`.
        candidates = [word] if word.startswith("/") else []
        relative = os.path.normpath(word.lstrip("/"))
        for directory in view.directories:
            if self._has_entry(get_host_path(directory, view.mounts), relative.partition("/")[0]):
                candidates.append(os.path.join(directory, relative))
        if "/" not in word:
            programs = (os.path.join(path, word) for path in view.programs if self._has_entry(path, word))
            candidates += [program for program in programs if os.path.isfile(program)][:1]
        for candidate in candidates:
            path = get_host_path(candidate, view.mounts)
            if path is None or is_node_local_path(path) or _SYSTEM_PATH.fullmatch(path):
                continue
            if os.path.isfile(path):
                self._add_file(path, os.path.dirname(os.path.normpath(candidate)), view, env, rule)
            elif rule in ("inherited", "never") or path in self._roots or not os.path.isdir(path):
                continue
            elif rule == "always" and not is_cache_name(os.path.basename(path)):
                self.sources.setdefault(path, InputSource(has_outputs=True))
            else:
                self.add_mount(ContainerMount(source=path, target=path))

    def _add_file(
        self, path: str, directory: str, view: _StepFilesystemView, env: Mapping[str, str], rule: _DirectoryRule
    ) -> None:
        """`directory` holds the file, as the step sees it."""
        self.sources.setdefault(path, InputSource())
        directories = tuple(dict.fromkeys((view.directories[0], directory)))
        script_view = _StepFilesystemView(mounts=view.mounts, directories=directories, programs=view.programs)
        if (visit := (path, script_view, rule == "inherited")) in self._visited:
            return
        self._visited.add(visit)
        if view.mounts is None and os.path.basename(directory) == "bin":
            self._add_python_environment(os.path.dirname(directory))
        with suppress(OSError), open(path, "rb") as stream:
            start = stream.read(2)
            if start == b"#!" or path.endswith(_SCRIPT_SUFFIXES):
                text = (start + stream.read(_MAX_SCRIPT_BYTES)).decode(errors="replace")
                self._add_text(text.replace("\0", " "), script_view, env)
            elif rule != "inherited" and os.path.splitext(path)[1] in _CONFIGURATION_SUFFIXES:
                data = start + stream.read(_MAX_CONFIGURATION_BYTES)
                if len(data) <= _MAX_CONFIGURATION_BYTES and b"\0" not in data:
                    self._add_text(remove_output_settings(data.decode(errors="replace")), script_view, env)

    def _add_python_environment(self, prefix: str) -> None:
        """Outside a container, the installed packages are compared instead of an image."""
        for directory in set(glob.glob(f"{glob.escape(prefix)}/lib/python3*/site-packages")) - self.site_packages:
            self.site_packages.add(directory)
            for name in self._list_directory(directory):
                if name in _ENGINE_PACKAGES:
                    self.sources.setdefault(os.path.join(directory, name), InputSource(by_content=False))
                elif name.endswith(".dist-info") and name.startswith(_ENGINE_DISTRIBUTIONS):
                    with suppress(OSError, ValueError, KeyError):
                        origin = json.loads(Path(directory, name, "direct_url.json").read_bytes())
                        if origin["dir_info"]["editable"]:
                            checkout = unquote(origin["url"].removeprefix("file://"))
                            self.sources.setdefault(checkout, InputSource(has_outputs=True))

    def _resolve_paths(self, words: Iterable[str], view: _StepFilesystemView) -> set[str]:
        paths = (
            get_host_path(os.path.join(directory, self._expand_home(word)), view.mounts)
            for word in words
            for directory in view.directories
            if word and not word.startswith(("$", "@{"))
        )
        return set(filter(None, paths))

    def _expand_home(self, word: str) -> str:
        return self._env.get("HOME", "~") + word[1:] if word.startswith("~/") else word

    def _has_entry(self, directory: str | None, name: str) -> bool:
        """One listing replaces a `stat` for each word of a script."""
        return directory is not None and (name == ".." or name in self._list_directory(directory))

    def _list_directory(self, directory: str) -> frozenset[str]:
        if directory not in self._listings:
            self._listings[directory] = frozenset()
            with suppress(OSError):
                self._listings[directory] = frozenset(os.listdir(directory))
        return self._listings[directory]


def _list_setup_scripts(container: ContainerSpec) -> list[str]:
    script = container.setup_script
    return [script, script.replace("/configs/", "/configs/patches/", 1)] if script else []
