"""Links a Rust crate of router policies into a Dynamo checkout, in place of Dynamo's own plug-in catalog."""

import json
import os
import re
import shutil
import tomllib
from pathlib import Path

from orchestrator.images.errors import ImageError
from orchestrator.images.store import hash_file, hash_values

BUILD_ENV = frozendict(MATURIN_PEP517_ARGS="--features custom-policy")
"""Enables the catalog in a Dynamo whose default features lack it."""

_BINDINGS_DIRECTORY = "lib/bindings/python"
_PLUGIN_DIRECTORY = "lib/router-plugins/slurmserve-plugin"
_CATALOG_DEPENDENCY = "dynamo-worker-selection-policy-catalog"
_ROUTER_DEPENDENCY = "dynamo-kv-router"
_IGNORED_DIRECTORIES = ("target", ".git")


def hash_crate(crate: Path) -> str:
    """Return a digest of the crate's file names and contents. Raise ImageError if `crate` is not a crate."""
    _read_package_name(crate)
    return hash_values({name: hash_file(crate / name) for name in _list_files(crate)})


def link_crate(crate: Path, expected_digest: str | None, checkout: Path) -> None:
    """Copy `crate` into `checkout`, and make it build against that checkout's router."""
    bindings, copy = checkout / _BINDINGS_DIRECTORY, checkout / _PLUGIN_DIRECTORY
    dependencies = tomllib.loads((bindings / "Cargo.toml").read_text()).get("dependencies", {})
    if _CATALOG_DEPENDENCY not in dependencies:
        raise ImageError("this Dynamo has no catalog of router plug-ins", hint="Set `rev` to a later commit.")
    for name in _list_files(crate):
        (copy / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(crate / name, copy / name)
    if hash_crate(copy) != expected_digest:
        raise ImageError("was modified before its image was built", where=str(crate), transient=True)

    manifest = tomllib.loads((copy / "Cargo.toml").read_text(encoding="utf-8-sig"))
    declared = manifest.get("dependencies", {}).get(_ROUTER_DEPENDENCY)
    if declared is not None:
        router_path = os.path.relpath(bindings / dependencies[_ROUTER_DEPENDENCY]["path"], copy)
        features = declared.get("features", []) if isinstance(declared, dict) else []
        _replace_dependency(copy, _ROUTER_DEPENDENCY, path=router_path, features=features)
    package, path = _read_package_name(copy), os.path.relpath(copy, bindings)
    _replace_dependency(bindings, _CATALOG_DEPENDENCY, package=package, path=path, optional=True)


def _list_files(crate: Path) -> list[str]:
    names: list[str] = []
    for directory, subdirectories, files in crate.walk(follow_symlinks=True):
        if directory == crate:
            subdirectories[:] = set(subdirectories).difference(_IGNORED_DIRECTORIES)
        names += (str((directory / name).relative_to(crate)) for name in files if (directory / name).is_file())
    return sorted(names)


def _read_package_name(crate: Path) -> str:
    try:
        return str(tomllib.loads((crate / "Cargo.toml").read_text(encoding="utf-8-sig"))["package"]["name"])
    except (OSError, ValueError, KeyError, TypeError) as error:
        raise ImageError(
            f"has no readable Cargo.toml with a package name ({error})",
            where=str(crate),
            hint="Set `dynamo.source.router_plugin_crate` to a crate's directory in /configs or in another mount.",
        ) from None


def _replace_dependency(crate: Path, name: str, **fields: object) -> None:
    """Replace each declaration of `name`, which is an inline table, a version or a `[dependencies.NAME]` table."""
    path = crate / "Cargo.toml"
    items = [f"{key} = {json.dumps(value)}" for key, value in fields.items()]
    text = path.read_text(encoding="utf-8-sig")
    text = re.sub(rf'(?m)^{name}\s*=\s*(\{{[^}}]*\}}|"[^"]*")', lambda _: f"{name} = {{ {', '.join(items)} }}", text)
    table = rf"(?m)^(\[(?:dev-)?dependencies\.{name}\]).*\n(?:(?!\[).*\n?)*"
    path.write_text(re.sub(table, lambda match: "\n".join((match[1], *items, "\n")), text))
