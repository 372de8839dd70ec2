"""The interface between the importer and a container runtime."""

from pathlib import Path
from typing import Protocol

from msgspec import Struct

from orchestrator.images.credentials import RegistryCredentials
from orchestrator.images.import_session import ImportSession
from orchestrator.images.reference import ImageReference
from orchestrator.model.plan import ContainerMount


class ImagePullRequest(Struct, frozen=True, kw_only=True):
    reference: ImageReference
    """Pinned to the digest of the platform-specific manifest."""
    architecture: str
    credentials: RegistryCredentials | None
    plain_http: bool
    output: Path


class ContainerCommand(Struct, frozen=True, kw_only=True):
    """Runs as the container's root, on a writable filesystem, without GPUs."""

    key: str
    image: Path
    argv: tuple[str, ...]
    env: dict[str, str]
    """Overrides the image's variables. The values never appear in a command line."""
    mounts: tuple[ContainerMount, ...]
    """Directories only."""
    save_as: Path | None = None
    """If set, the modified filesystem is saved as this squash file."""


class ImageTool(Protocol):
    def pull_image(self, request: ImagePullRequest, session: ImportSession) -> None: ...

    def run_container(self, command: ContainerCommand, session: ImportSession) -> None: ...
