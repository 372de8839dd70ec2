"""Image aliases: those of the cluster profile, then those shipped in `images/`."""

from collections.abc import Mapping
from functools import cache

import yaml

from orchestrator.host.paths import get_shipped_directory


@cache
def load_shipped_aliases() -> dict[str, str]:
    aliases: dict[str, str] = {}
    for path in sorted(get_shipped_directory("images").glob("*.yaml")):
        aliases |= yaml.load(path.read_bytes(), yaml.CSafeLoader)
    return aliases


def resolve_alias(name: str, cluster_aliases: Mapping[str, str]) -> str:
    """Return the reference for the alias `name`, or `name` itself. A cluster alias may name a shipped one."""
    name = cluster_aliases.get(name, name)
    return load_shipped_aliases().get(name, name)
