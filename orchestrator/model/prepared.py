"""The images and models that are prepared for a plan before its nodes are requested."""

from msgspec import Struct, field


class PreparedImage(Struct, frozen=True, kw_only=True):
    path: str
    """The squash file."""
    digest: str
    """Identifies the content: the digest of the platform's manifest, or a key for a derived image or a file."""
    architecture: str = ""
    offset: int = 0
    """The byte offset of the filesystem in a SIF file."""
    base_digest: str | None = None
    """For a derived image, the digest of its base image."""
    dynamo: str | None = None
    """For a derived image, the Dynamo that was added: a version or a commit."""
    env: dict[str, str] = field(default_factory=dict)
    """The image's own variables, for a runtime that does not read them from the file."""
    workdir: str = "/"
    versions: dict[str, str] = field(default_factory=dict)
    """The versions of the image's Python packages that affect results."""
    inspection: str = ""
    """The JSON file with the engine's argument parser. Empty when the image could not be inspected."""


class PreparedModel(Struct, frozen=True, kw_only=True):
    source: str
    """`hf:REPO`."""
    revision: str
    """The commit."""
    path: str
    """The snapshot's directory."""
    cache: str
    """The hub cache that holds `path`."""


class PreparedArtifacts(Struct, frozen=True, kw_only=True):
    images: dict[str, PreparedImage] = field(default_factory=dict)
    """Has the keys of `Plan.images`, or only those of `Plan.required_images`."""
    model_path: str = ""
    model_revision: str | None = None
    model_cache: str | None = None
    """For an `hf:` model, the hub cache that holds `model_path`."""
    extra_models: tuple[PreparedModel, ...] = ()
    """The draft models and tokenizers of `Plan.extra_models`, in that order."""
    setup_digest: str | None = None
    """The SHA-256 of the setup script, as it was when the job was prepared."""
    notes: tuple[str, ...] = ()
