"""Registry credentials, read from the configuration files of enroot, Apptainer and Docker."""

import base64
import json
import re
import subprocess
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from string import Template

from orchestrator.images.errors import ImageError
from orchestrator.images.reference import DOCKER_HUB, ImageReference, normalize_registry

_ENROOT_CONFIG_FILE = Path("/etc/enroot/enroot.conf")
# If the password starts with $, enroot evaluates the rest of the line in a shell.
_NETRC_ENTRY = re.compile(r"^[ \t]*machine\s+(\S+)\s+login\s+(\S+)\s+password\s+(\$.*|\S+)", re.MULTILINE)
# enroot 3 documents Docker Hub credentials under the host name of the token server.
_TOKEN_SERVERS = {"auth.docker.io": DOCKER_HUB}
_PASSWORD_TIMEOUT_S = 60


@dataclass(frozen=True)
class RegistryCredentials:
    user: str
    password: str = field(repr=False)


def find_credentials(reference: ImageReference, env: Mapping[str, str]) -> RegistryCredentials | None:
    """Return the credentials stored for exactly `reference.registry`, or None."""
    home = Path(env.get("HOME") or Path.home())
    hostname = reference.registry.partition(":")[0]
    netrc_file = _find_enroot_config_directory(env, home) / ".credentials"
    netrc = _read_optional_text(netrc_file)
    for entry in _NETRC_ENTRY.finditer(netrc):
        machine, user, password = entry.groups()
        if normalize_registry(_TOKEN_SERVERS.get(machine.lower(), machine)) in (reference.registry, hostname):
            where = f"{netrc_file}:{netrc.count('\n', 0, entry.end()) + 1}"
            return RegistryCredentials(user, _expand_password(password, env, where) if password[0] == "$" else password)
    for path in (
        home / ".apptainer/docker-config.json",
        Path(env.get("DOCKER_CONFIG") or home / ".docker") / "config.json",
    ):
        for registry, credentials in _read_docker_credentials(path):
            if registry == reference.registry:
                return credentials
    return None


def _expand_password(expression: str, env: Mapping[str, str], where: str) -> str:
    """Evaluate `$VARIABLE` or `$(COMMAND)`. Errors never quote `expression` or its output."""
    try:
        result = subprocess.run(
            ["/bin/sh", "-e"],
            input=f'{{ password={expression}\n}} </dev/null\nprintf %s "$password"',
            env=env,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            text=True,
            timeout=_PASSWORD_TIMEOUT_S,
        )
    except subprocess.TimeoutExpired:
        what = f"the password command timed out after {_PASSWORD_TIMEOUT_S} s"
        raise ImageError(what, where=where, transient=True) from None
    if result.returncode or not result.stdout:
        raise ImageError(
            f"the password command exited with status {result.returncode}"
            if result.returncode
            else "the password expands to an empty string",
            where=where,
            hint="Export its variable, or check that its command works, here and on the node that imports.",
        )
    return result.stdout


def _find_enroot_config_directory(env: Mapping[str, str], home: Path) -> Path:
    config_home = env.get("XDG_CONFIG_HOME") or str(home / ".config")
    setting = re.search(r"^ENROOT_CONFIG_PATH[ \t=]+(\S+)", _read_optional_text(_ENROOT_CONFIG_FILE), re.MULTILINE)
    template = Template(setting[1] if setting else "${XDG_CONFIG_HOME}/enroot")
    default = template.safe_substitute(env, HOME=home, XDG_CONFIG_HOME=config_home)
    return Path(env.get("ENROOT_CONFIG_PATH") or default)


def _read_docker_credentials(path: Path) -> Iterator[tuple[str, RegistryCredentials]]:
    try:
        for address, entry in json.loads(_read_optional_text(path) or "{}").get("auths", {}).items():
            if entry.get("auth"):
                user, _, password = base64.b64decode(entry["auth"]).decode().partition(":")
                yield (normalize_registry(address.split("://")[-1].split("/")[0]), RegistryCredentials(user, password))
    except ValueError, AttributeError, TypeError:
        raise ImageError(
            "is not a Docker login file", where=str(path), hint="Log in again, or remove the file."
        ) from None


def _read_optional_text(path: Path) -> str:
    return path.read_text(encoding="utf-8-sig", errors="replace") if path.is_file() else ""
