"""Parses image references in Docker's and enroot's syntax."""

import re

from msgspec import Struct

from orchestrator.images.errors import ImageError

DOCKER_HUB = "docker.io"
OCI_ARCHITECTURES = {"x86_64": "amd64", "aarch64": "arm64"}
_HUB_NAMES = (DOCKER_HUB, "index.docker.io", "registry-1.docker.io", "registry.hub.docker.com")
_FILE_SUFFIXES = (".sqsh", ".squashfs", ".sif")
_MAX_LENGTH = 1024

_REFERENCE = re.compile(
    r"(?:(?P<user>[^@/#:]+)@(?!sha256:))?"
    r"(?:(?P<marked>[A-Za-z0-9.-]+(?::\d{1,5})?)#"
    r"|(?P<registry>(?:[A-Za-z0-9-]+(?:\.[A-Za-z0-9-]+)+|localhost)(?::\d{1,5})?|[A-Za-z0-9-]+:\d{1,5})/)?"
    r"(?P<repository>[a-z0-9][a-z0-9._-]*(?:/[a-z0-9][a-z0-9._-]*)*)"
    r"(?::(?P<tag>[A-Za-z0-9_][A-Za-z0-9_.-]{0,127}))??"
    r"(?:[@:](?P<digest>sha256:[0-9a-f]{64}))?"
)


class ImageReference(Struct, frozen=True):
    registry: str
    repository: str
    version: str
    """A tag, or a digest."""

    @property
    def is_pinned(self) -> bool:
        return self.version.startswith("sha256:")

    @property
    def host(self) -> str:
        """The host, with its port, that serves the registry API."""
        return "registry-1.docker.io" if self.registry == DOCKER_HUB else self.registry

    def __str__(self) -> str:
        # Before a slash, a host name without a dot or port would be parsed as a Docker Hub account.
        separator = "/" if re.search(r"[.:]|^localhost$", self.registry) else "#"
        return f"{self.registry}{separator}{self.repository}{'@' if self.is_pinned else ':'}{self.version}"


def is_file_reference(text: str) -> bool:
    return text.startswith(("/", "./", "../", "~")) or text.endswith(_FILE_SUFFIXES)


def normalize_registry(host: str) -> str:
    """Return the canonical registry name. Docker Hub has several host names."""
    return DOCKER_HUB if host.lower() in _HUB_NAMES else host.lower()


def parse_reference(text: str) -> ImageReference:
    """Parse `text` or raise ImageError. A digest overrides a tag, and a user name is ignored."""
    bare = text.strip().removeprefix("docker://")
    match = _REFERENCE.fullmatch(bare) if len(bare) <= _MAX_LENGTH else None
    if match is None:
        raise _build_reference_error(bare)
    registry = normalize_registry(match["marked"] or match["registry"] or DOCKER_HUB)
    repository = match["repository"]
    if registry == DOCKER_HUB and "/" not in repository:
        repository = f"library/{repository}"
    return ImageReference(registry, repository, match["digest"] or match["tag"] or "latest")


def normalize_reference(text: str) -> str:
    """Return the canonical form of a registry reference. A file path is returned unchanged."""
    return text if is_file_reference(text) else str(parse_reference(text))


def _build_reference_error(text: str) -> ImageError:
    if re.match(r"[^/@]+:[^/@]+@(?!sha256:)", text):
        return ImageError(
            "an image reference cannot hold a password",
            hint="Put the credentials in ~/.config/enroot/.credentials or ~/.docker/config.json.",
        )
    is_valid_in_lower_case = len(text) <= _MAX_LENGTH and _REFERENCE.fullmatch(text.lower())
    return ImageError(
        "is not an image reference, a squash file or a known alias",
        where=text[:200],
        hint="An image name must be in lower case."
        if is_valid_in_lower_case
        else "Write [REGISTRY/]NAME[:TAG][@sha256:DIGEST], or the path of a squash file.",
    )
