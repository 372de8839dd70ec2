"""The records that the cache stores, and the requests that fill it."""

from msgspec import Struct, field

from orchestrator.model.codec import SHARED_FORMAT
from orchestrator.model.plan import DynamoInstallSpec


class ResolvedReference(Struct, frozen=True, kw_only=True):
    """The last successful resolution of a reference for one architecture."""

    format: int = SHARED_FORMAT
    top_digest: str
    """The digest of the index, or of the manifest if the reference names no index."""
    digest: str
    """The digest of the platform-specific manifest."""
    env: dict[str, str] = field(default_factory=dict)
    workdir: str = "/"


class ImageRecord(Struct, frozen=True, kw_only=True):
    """A validated image."""

    format: int = SHARED_FORMAT
    name: str
    """The source reference or file path."""
    digest: str
    architecture: str
    file: str | None = None
    """The path of a user's squash file, which is not copied into the cache."""
    size: int
    modified_at: int
    sha256: str | None = None
    env: dict[str, str] = field(default_factory=dict)
    enroot_env: bool = False
    """The image contains `env` in the file that enroot reads, /etc/environment."""
    workdir: str = "/"
    base_key: str | None = None
    base_digest: str | None = None
    dynamo: str | None = None
    script: str | None = None

    def get_runtime_env(self, runtime: str) -> dict[str, str]:
        """Return the image's variables, or none if `runtime` reads them from the image itself."""
        return {} if runtime == "pyxis" and self.enroot_env else self.env


class JobPin(Struct, frozen=True, kw_only=True):
    """The images that one unfinished job needs."""

    format: int = SHARED_FORMAT
    job: str
    names: tuple[str, ...]
    keys: tuple[str, ...] = ()


class CacheSettings(Struct, frozen=True, kw_only=True):
    """The cluster settings that the login node and the import job need."""

    images_dir: str
    models_dir: str
    cache_dir: str = ""
    architecture: str | None
    runtime: str
    path: tuple[str, ...] = ()
    configs_dir: str | None = None
    import_on_login: bool = False
    git_http_version: str | None = None


class ImageDerivation(Struct, frozen=True, kw_only=True):
    """The additions to a base image. Every field is resolved to immutable content."""

    key: str
    digest: str
    dynamo: DynamoInstallSpec | None
    script: str | None
    script_sha256: str | None
    router_plugin: str | None = None
    router_plugin_digest: str | None = None


class ImageTask(Struct, frozen=True, kw_only=True):
    name: str
    architecture: str
    base_key: str
    origin: ResolvedReference
    """For a user's file, only the digests are set."""
    inspection: str
    """The inspection file's name. The requester sets it, because the importer may be another release."""
    derivation: ImageDerivation | None = None

    @property
    def key(self) -> str:
        """The key of the image that jobs run: the derived image, or else the base image."""
        return self.derivation.key if self.derivation else self.base_key


class ModelTask(Struct, frozen=True, kw_only=True):
    name: str
    """The hub repository id."""
    key: str
    revision: str
    weights: bool
    hub: str
    """The hub cache directory."""


class ImportRequest(Struct, frozen=True, kw_only=True):
    """A request to import one image or to download one model."""

    format: int = SHARED_FORMAT
    settings: CacheSettings
    image: ImageTask | None = None
    model: ModelTask | None = None

    @property
    def task(self) -> ImageTask | ModelTask:
        task = self.image or self.model
        assert task is not None
        return task

    @property
    def root(self) -> str:
        """The store directory that holds this request's lock and run directory."""
        return self.settings.images_dir if self.image else self.settings.models_dir
