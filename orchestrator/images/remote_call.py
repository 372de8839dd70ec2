"""Calls a function on the login node: in this process, or over SSH through `python -m` of this module."""

import asyncio
import importlib
import os
import sys
from collections.abc import Callable, Mapping
from typing import Any, get_type_hints

from msgspec import Struct, convert, json

from orchestrator.host.base import Host
from orchestrator.host.installation import is_stale_staging
from orchestrator.host.variables import is_machine_variable
from orchestrator.images.errors import ImageError, SerializedImageError, convert_os_errors
from orchestrator.images.records import CacheSettings
from orchestrator.model.codec import encode_json
lazy from orchestrator.config.cluster_model import ClusterConfig

_SETUP_HINT = "Run `slurmserve cluster setup`. If the architectures differ, set the cluster's `login_python`."


class _RemoteReply(Struct, frozen=True):
    value: Any = None
    fault: SerializedImageError | None = None


def build_cache_settings(cluster: ClusterConfig) -> CacheSettings:
    assert cluster.images_dir and cluster.cache_dir, "load_cluster fills these in"
    return CacheSettings(
        images_dir=cluster.images_dir,
        models_dir=f"{cluster.cache_dir}/models",
        cache_dir=cluster.cache_dir,
        architecture=cluster.architecture,
        runtime=cluster.runtime,
        path=cluster.path,
        configs_dir=cluster.configs_dir,
        import_on_login=cluster.import_on == "login",
        git_http_version=cluster.git_http_version,
    )


def require_current_staging(python: str) -> None:
    """Raise ImageError if `python` was staged by another slurmserve version, which would misread requests."""
    if is_stale_staging(python):
        raise ImageError(
            "was staged for another version of slurmserve",
            where=python,
            hint="Run `slurmserve cluster setup` again, then repeat this command. Running jobs keep their files.",
        )


def prepend_tool_path(settings: CacheSettings, env: Mapping[str, str]) -> dict[str, str]:
    return {**env, "PATH": os.pathsep.join([*settings.path, env.get("PATH", os.defpath)])}


class LoginNode:
    def __init__(self, cluster: ClusterConfig, host: Host, env: Mapping[str, str]) -> None:
        """`env` is the submitter's environment."""
        self.host = host
        portable_env = {k: v for k, v in env.items() if host.is_local or not is_machine_variable(k)}
        self.env = portable_env | cluster.env
        self.python = sys.executable if host.is_local else cluster.login_python or cluster.build_site_settings().python

    async def call_function[Request, Reply](
        self, function: Callable[[Request, Mapping[str, str]], Reply], request: Request, timeout_s: float = 300
    ) -> Reply:
        """Return `function(request, env)`. `function` must be module-level and have type annotations."""
        if self.host.is_local:
            with convert_os_errors():
                return await asyncio.to_thread(function, request, self.env)
        output = await self.run_module(
            __name__, function.__module__, function.__name__, stdin=encode_json(request), timeout_s=timeout_s
        )
        # A login shell may print other lines before the reply.
        reply = json.decode(output.splitlines()[-1], type=_RemoteReply)
        if reply.fault:
            raise reply.fault.to_error()
        value: Reply = convert(reply.value, get_type_hints(function)["return"])
        return value

    async def run_module(self, module: str, *arguments: str, stdin: bytes = b"", timeout_s: float) -> str:
        """Run `python -m module` on the login node and return its output. Raise ImageError if it fails."""
        require_current_staging(self.python)
        result = await self.host.run_command(
            [self.python, "-I", "-m", module, *arguments],
            env=self.env,
            inherit_env=not self.host.is_local,
            stdin=stdin,
            timeout_s=timeout_s,
        )
        if result.status:
            last_line = (result.stderr.strip().splitlines() or [f"exit status {result.status}"])[-1]
            raise ImageError(f"cannot run on the login node: {last_line}", where=self.python, hint=_SETUP_HINT)
        return result.stdout


def _serve_call(module: str, name: str) -> None:
    function = getattr(importlib.import_module(module), name)
    request = json.decode(sys.stdin.buffer.read(), type=next(iter(get_type_hints(function).values())))
    try:
        with convert_os_errors():
            reply = _RemoteReply(value=function(request, os.environ))
    except ImageError as error:
        reply = _RemoteReply(fault=SerializedImageError(error.what, error.where, error.hint, error.transient))
    sys.stdout.buffer.write(b"\n" + encode_json(reply))


if __name__ == "__main__":
    _serve_call(*sys.argv[1:])
