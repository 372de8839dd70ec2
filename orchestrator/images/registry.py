"""An OCI registry client that resolves a reference to the manifest of one architecture."""

import hashlib
import ipaddress
import os
import ssl
import urllib.request
from collections.abc import Mapping
from functools import cache

import httpx
import msgspec

from orchestrator.images.credentials import find_credentials
from orchestrator.images.errors import ImageError
from orchestrator.images.records import ResolvedReference
from orchestrator.images.reference import OCI_ARCHITECTURES, ImageReference

_MANIFEST_TYPES = (
    "application/vnd.oci.image.index.v1+json, application/vnd.docker.distribution.manifest.list.v2+json, "
    "application/vnd.oci.image.manifest.v1+json, application/vnd.docker.distribution.manifest.v2+json"
)
_TIMEOUT = httpx.Timeout(20.0, connect=5.0)
_CA_VARIABLES = ("SSL_CERT_FILE", "SSL_CERT_DIR", "CURL_CA_BUNDLE")
# The paths on Debian and Red Hat. A Python that was built for another system does not find them.
SYSTEM_CA_BUNDLES = ("/etc/ssl/certs/ca-certificates.crt", "/etc/pki/tls/certs/ca-bundle.crt")
_LOGIN_HINT = (
    "Check the image's name, and your login for this registry in ~/.config/enroot/.credentials "
    "or ~/.docker/config.json."
)


class _OciPlatform(msgspec.Struct):
    os: str = "linux"
    architecture: str = ""


class _OciDescriptor(msgspec.Struct):
    digest: str
    platform: _OciPlatform = msgspec.field(default_factory=_OciPlatform)


class _OciManifest(msgspec.Struct):
    manifests: list[_OciDescriptor] = []
    config: _OciDescriptor | None = None


class _OciProcessConfig(msgspec.Struct, rename="pascal"):
    env: list[str] | None = None
    working_dir: str | None = None


class _OciImageConfig(msgspec.Struct):
    architecture: str = ""
    config: _OciProcessConfig | None = None


class _TokenResponse(msgspec.Struct):
    token: str = ""
    access_token: str = ""


def is_plain_http(reference: ImageReference, env: Mapping[str, str]) -> bool:
    """Return True only for a loopback registry, or if ENROOT_ALLOW_HTTP is set."""
    hostname = reference.host.partition(":")[0]
    try:
        is_loopback = ipaddress.ip_address(hostname).is_loopback
    except ValueError:
        is_loopback = hostname == "localhost"
    return is_loopback or env.get("ENROOT_ALLOW_HTTP", "").lower() in ("y", "yes", "true", "1")


def resolve_reference(
    reference: ImageReference, architecture: str, env: Mapping[str, str], cached: ResolvedReference | None
) -> ResolvedReference:
    """Return `cached` if it is still current, or else resolve `reference` again.

    Raises ImageError, which is transient if the registry gave no usable response.
    """
    repository = RepositoryClient(reference, env)
    if cached is not None:
        # A HEAD request does not count against a registry's pull rate limit.
        response = repository.send_request("HEAD", f"manifests/{reference.version}")
        if response.headers.get("docker-content-digest") == cached.top_digest:
            return cached

    expected = OCI_ARCHITECTURES.get(architecture, architecture)
    top_digest, manifest = repository.fetch_document("manifests", reference.version, _OciManifest)
    digest = top_digest
    if manifest.manifests:
        available = [entry for entry in manifest.manifests if entry.platform.os == "linux"]
        chosen = next((entry for entry in available if entry.platform.architecture == expected), None)
        if chosen is None:
            raise _build_architecture_error(reference, expected, [entry.platform.architecture for entry in available])
        digest, manifest = repository.fetch_document("manifests", chosen.digest, _OciManifest)
    if manifest.config is None:
        raise ImageError("has no OCI or Docker v2 image manifest", where=str(reference))
    _, config = repository.fetch_document("blobs", manifest.config.digest, _OciImageConfig)
    if config.architecture != expected:
        raise _build_architecture_error(reference, expected, [config.architecture])
    process = config.config or _OciProcessConfig()
    return ResolvedReference(
        top_digest=top_digest,
        digest=digest,
        env=dict(pair.partition("=")[::2] for pair in process.env or ()),
        workdir=process.working_dir or "/",
    )


def _build_architecture_error(reference: ImageReference, expected: str, available: list[str]) -> ImageError:
    return ImageError(
        f"has no {expected} image, only {', '.join(sorted(set(available))) or 'none for Linux'}",
        where=str(reference),
        hint="Use a tag that is built for the compute nodes, or correct the cluster's `architecture`.",
    )


@cache
def _get_http_client(proxy: str | None, ca_paths: tuple[str, ...]) -> httpx.Client:
    """The client is cached, because loading the certificates takes longer than a cache hit."""
    context = httpx.create_ssl_context(trust_env=False)
    context.load_default_certs()
    # Like curl, accept a site CA that lacks the X.509 extensions which this flag requires.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    for path in filter(os.path.exists, ca_paths):
        try:
            context.load_verify_locations(*((None, path) if os.path.isdir(path) else (path, None)))
        except OSError as error:
            hint = f"Give {' or '.join(_CA_VARIABLES)} certificates in PEM format."
            raise ImageError(f"cannot be read as CA certificates: {error}", where=path, hint=hint) from None
    transport = httpx.HTTPTransport(proxy=proxy, verify=context)
    return httpx.Client(transport=transport, timeout=_TIMEOUT, follow_redirects=True, trust_env=False)


class RepositoryClient:
    def __init__(self, reference: ImageReference, env: Mapping[str, str]) -> None:
        self._reference = reference
        self._env = env
        self._scheme = "http" if is_plain_http(reference, env) else "https"
        self._headers = {"accept": _MANIFEST_TYPES}
        self._auth: tuple[str, str] | None = None

    def fetch_document[T](self, endpoint: str, name: str, document_type: type[T]) -> tuple[str, T]:
        """Return the digest and the decoded content of `endpoint/name`."""
        body = self.send_request("GET", f"{endpoint}/{name}").content
        digest = f"sha256:{hashlib.sha256(body).hexdigest()}"
        if name.startswith("sha256:") and name != digest:
            raise self._build_error(f"the registry's response does not match the digest {name}", transient=True)
        return digest, self._decode_document(body, document_type)

    def send_request(self, method: str, path: str) -> httpx.Response:
        url = self._build_url(path)
        response = self._send_once(method, url, self._headers, self._auth)
        if response.status_code == 401:
            self._authenticate(response.headers.get("www-authenticate", ""))
            response = self._send_once(method, url, self._headers, self._auth)
        return self._require_success(response)

    def find_token_host(self) -> str | None:
        """Return the host that issues this registry's bearer tokens, or None if it uses none."""
        response = self._send_once("HEAD", self._build_url(f"manifests/{self._reference.version}"), self._headers, None)
        bearer = self._parse_bearer_challenge(response.headers.get("www-authenticate", ""))
        return httpx.URL(bearer[0]).host if bearer else None

    def _build_url(self, path: str) -> str:
        return f"{self._scheme}://{self._reference.host}/v2/{self._reference.repository}/{path}"

    def _parse_bearer_challenge(self, challenge: str) -> tuple[str, dict[str, str]] | None:
        """Return the token server's URL and query parameters, or None if the scheme is not Bearer."""
        scheme, _, rest = challenge.partition(" ")
        if scheme.lower() != "bearer":
            return None
        fields = urllib.request.parse_keqv_list(urllib.request.parse_http_list(rest))
        realm = fields.pop("realm", "")
        if not realm.startswith(("https://", f"{self._scheme}://")):
            raise self._build_error("the registry asks for a login over a connection without TLS")
        return realm, fields

    def _authenticate(self, challenge: str) -> None:
        credentials = find_credentials(self._reference, self._env)
        auth = (credentials.user, credentials.password) if credentials else None
        if (bearer := self._parse_bearer_challenge(challenge)) is None:
            self._auth = auth
            return
        realm, fields = bearer
        fields.setdefault("scope", f"repository:{self._reference.repository}:pull")
        response = self._require_success(
            self._send_once("GET", str(httpx.URL(realm).copy_merge_params(fields)), {}, auth)
        )
        token_response = self._decode_document(response.content, _TokenResponse)
        self._headers["authorization"] = f"Bearer {token_response.token or token_response.access_token}"

    def _send_once(
        self, method: str, url: str, headers: Mapping[str, str], auth: tuple[str, str] | None
    ) -> httpx.Response:
        ca_paths = (*SYSTEM_CA_BUNDLES, *(self._env.get(name, "") for name in _CA_VARIABLES))
        try:
            client = _get_http_client(self._find_proxy(httpx.URL(url)), ca_paths)
            return client.request(method, url, headers=headers, auth=auth)
        except (httpx.HTTPError, httpx.InvalidURL) as error:
            raise self._build_error(
                f"the registry cannot be reached: {error or type(error).__name__}",
                hint="Check the registry's name, and https_proxy if this site needs one.",
                transient=True,
            ) from error

    def _find_proxy(self, url: httpx.URL) -> str | None:
        settings = {name.lower(): value for name, value in self._env.items() if value}
        exempt = (name.strip().lstrip(".") for name in settings.get("no_proxy", "").split(","))
        if any(name == "*" or f".{url.host}".endswith(f".{name}") for name in exempt):
            return None
        proxy = settings.get(f"{url.scheme}_proxy")
        return proxy if proxy is None or "://" in proxy else f"http://{proxy}"

    def _require_success(self, response: httpx.Response) -> httpx.Response:
        if response.is_success:
            return response
        status = response.status_code
        what = f"the registry answered {status} {response.reason_phrase}"
        if status in (401, 403):
            raise self._build_error(what, hint=_LOGIN_HINT)
        if status == 404:
            raise self._build_error(what, hint="Check the image's name and tag. Nightly tags are often deleted.")
        if status == 429:
            raise self._build_error(what, hint="Wait, or log in for a higher limit.", transient=True)
        raise self._build_error(what, transient=status >= 500)

    def _decode_document[T](self, body: bytes, document_type: type[T]) -> T:
        try:
            return msgspec.json.decode(body, type=document_type)
        except msgspec.DecodeError as error:
            raise self._build_error(
                f"the response is not a valid registry document: {error}", transient=True
            ) from error

    def _build_error(self, what: str, *, hint: str = "", transient: bool = False) -> ImageError:
        return ImageError(what, where=str(self._reference), hint=hint, transient=transient)
