"""Bearer tokens for the TCP port. Only their hashes are stored."""

import hashlib
import hmac
import secrets
import time
from dataclasses import dataclass
from typing import Literal

from orchestrator.host.files import replace_file
from orchestrator.host.service_directory import ServiceDirectory
from orchestrator.model.codec import FORMAT, FormatError, decode_json, encode_json
from orchestrator.model.errors import ConflictError, NotFoundError

TokenScope = Literal["read", "full"]


@dataclass(frozen=True, kw_only=True)
class ApiToken:
    name: str
    scope: TokenScope
    digest: str
    created_at: float
    expires_at: float | None = None


@dataclass(frozen=True, kw_only=True)
class _TokenFile:
    format: int = FORMAT
    tokens: tuple[ApiToken, ...]


class TokenStore:
    """The file is read at each request, so a revoked token is rejected immediately."""

    def __init__(self, service_directory: ServiceDirectory) -> None:
        self._service_directory = service_directory

    def list_unexpired(self) -> list[ApiToken]:
        try:
            stored = decode_json(
                self._service_directory.tokens.read_bytes(), _TokenFile, where=str(self._service_directory.tokens)
            )
        except FileNotFoundError:
            return []
        except FormatError as error:
            error.hint = error.hint or "No token works until you repair it, or remove it and create new tokens."
            raise
        now = time.time()
        return [token for token in stored.tokens if token.expires_at is None or token.expires_at > now]

    def create_token(self, name: str, scope: TokenScope, *, lifetime_s: float | None = None) -> str:
        """Return the new token's secret, which is not stored. Raises ConflictError if `name` is in use."""
        secret = f"sst_{secrets.token_urlsafe(32)}"
        now = time.time()
        expires_at = None if lifetime_s is None else now + lifetime_s
        token = ApiToken(name=name, scope=scope, digest=_hash_secret(secret), created_at=now, expires_at=expires_at)
        with self._service_directory.hold_lock("tokens"):
            others = self.list_unexpired()
            if any(other.name == name for other in others):
                raise ConflictError(f"a token named {name!r} exists", hint="Revoke it, or use another name.")
            self._save_tokens([*others, token])
        return secret

    def revoke_token(self, name: str) -> None:
        with self._service_directory.hold_lock("tokens"):
            tokens = self.list_unexpired()
            if all(token.name != name for token in tokens):
                raise NotFoundError(f"no token is named {name!r}", hint="See `slurmserve token list`.")
            self._save_tokens([token for token in tokens if token.name != name])

    def find_token(self, secret: str) -> ApiToken | None:
        digest = _hash_secret(secret)
        return next((token for token in self.list_unexpired() if hmac.compare_digest(token.digest, digest)), None)

    def _save_tokens(self, tokens: list[ApiToken]) -> None:
        replace_file(self._service_directory.tokens, encode_json(_TokenFile(tokens=tuple(tokens))), mode=0o600)


def _hash_secret(secret: str) -> str:
    # 256 random bits cannot be guessed, so a slow or salted hash would add nothing.
    return hashlib.sha256(secret.encode()).hexdigest()
