"""Classifies the name of a variable, key or flag as that of a secret or of a setting."""

import re
from functools import lru_cache
from typing import Literal

_WORD = re.compile(r"[A-Z]+(?![a-z])|[A-Z]?[a-z]+")

_CREDENTIAL_QUALIFIER = re.compile(
    r"API|ACCESS|PRIVATE|AUTH|LICEN[CS]E|BEARER|REFRESH|SIGNING|ENCRYPTION|ADMIN|ACCOUNT|STORAGE|SUBSCRIPTION"
    r"|DB|MYSQL|REDIS|REGISTRY|HF|HUB|HUGGINGFACE|NGC|WANDB|OPENAI|ANTHROPIC|AZURE|AWS|GH|GITHUB|GITLAB"
)
_SECRET_WORD = re.compile(
    r"\w*(?:PASSWORD|PASSWD|PASSPHRASE)S?|\w*SECRETS?|CREDENTIALS?|CREDS|JWT|DSN|WEBHOOK|AUTHORIZATION"
    # Without a separator: `APIKEY`, `DBPASS`, `SSHPASS`.
    rf"|(?:{_CREDENTIAL_QUALIFIER.pattern}|SECRET|SSH|PG)(?:KEYS?|TOKENS?|PASS|PWD)"
)
_SECRET_PHRASE = re.compile(
    r"AUTH_(?:CONFIG|HEADER)$|BEARER$|CONNECTION_STRING|WEBHOOK_URL|SECRET_ID|OTLP_HEADERS|API_KEYS$"
)
# Each of these also names settings: `MAX_TOKEN`, `SORT_KEY`, `fusion_pass`, `PWD`.
_AMBIGUOUS_WORDS = frozenset(("TOKEN", "KEY", "PWD", "PW", "PASS", "PAT", "SAS", "AUTH", "COOKIE", "HEADERS"))
_ONLY_AT_END = frozenset(("PASS", "AUTH", "HEADERS"))
# These distinguish credentials of one kind: `SMTP_PASS_PROD`.
_VARIANT_WORD = re.compile(r"PROD|PRODUCTION|DEV|STAGING|TEST|CI|OLD|BACKUP|READ|WRITE|RO|RW|ADMIN")
_SETTING_WORD = re.compile(
    r"MAX|MIN|NUM|PER|FIRST|LAST|NEXT|NEW|TOTAL|INTER|MULTI|SINGLE|INPUT|OUTPUT|PROMPT|TEXT|DRAFT|SPECIAL"
    r"|BOS|EOS|EOT|PAD|UNK|SEP|CLS|MASK|STOP|START|END|IMAGE|VIDEO|AUDIO|THINK|REASONING|KV|CACHE"
    r"|SORT|PARTITION|ROUTING|AFFINITY|LOOKUP|HASH|INDEX|GROUP|LABEL|ANSWER|METRIC|PUBLIC|IDEMPOTENCY|HOST"
    r"|FUSION|FORWARD|BACKWARD|SECOND|TWO|USE|ENABLE|DISABLE|SKIP|REQUIRE|NO"
)
# After the secret word, these describe the secret or its location: `PASSWORD_FILE`, `TOKEN_THRESHOLD`.
_ATTRIBUTE_WORD = re.compile(
    r"FILE|PATH|DIR|URL|URI|ENDPOINT|SOCK|STDIN|ENV|VAR|NAME|IDS?|TYPE|MODE|METHOD|BACKEND|FORMAT|PREFIX|HELPER"
    r"|SIZE|LEN|LENGTH|LIMIT|COUNT|BUDGET|THRESHOLD|RATIO|RATE|TTL|TIMEOUT|INTERVAL|LATENCY|THROUGHPUT|USAGE"
    r"|ENABLED|REQUIRED|DTYPE|DIM|MAP|BLOCK|MS"
)
# Used where a client requires a key that the server never checks.
_DUMMY_VALUES = frozenset(("", "empty", "none", "null", "dummy", "unused", "0", "1", "true", "false"))
# `Authorization: Bearer X` has its secret in the next word.
_AUTHORIZATION_SCHEMES = frozenset(("bearer", "basic", "token", "apikey", "api-key"))
_NUMBER = re.compile(r"-?\d{1,10}(?:\.\d+)?")
_CREDENTIAL_VALUE = re.compile(r"(?![<\[])(?=(?:[^A-Za-z]*[A-Za-z]){3})\S{12,}")
_IDENTIFIER = re.compile(r"[a-z_]{1,16}")


@lru_cache(maxsize=4096)
def classify_name(name: str) -> Literal["secret", "probable", "improbable", "setting"]:
    """Classify `name`. For a `probable` or `improbable` name, the value determines whether it is a secret."""
    words = [word.upper() for word in _WORD.findall(name)]
    if _SECRET_PHRASE.search("_".join(words)):
        return "secret"
    index = max(
        (i for i, word in enumerate(words) if word in _AMBIGUOUS_WORDS or _SECRET_WORD.fullmatch(word)), default=None
    )
    if index is None:
        return "setting"
    prefix, word, suffix = words[:index], words[index], words[index + 1 :]
    is_last = all(map(_VARIANT_WORD.fullmatch, suffix))
    if any(map(_ATTRIBUTE_WORD.fullmatch, suffix)) or (word in _ONLY_AT_END and not is_last):
        return "setting"
    if any(map(_SECRET_WORD.fullmatch, words)) or (prefix and _CREDENTIAL_QUALIFIER.fullmatch(prefix[-1])):
        return "secret"
    if any(map(_SETTING_WORD.fullmatch, words)):
        # `MAX_TOKEN` is a count, and `IMAGE_PULL_TOKEN` a credential.
        return "improbable" if name.isupper() or (word == "TOKEN" and not suffix) else "setting"
    if name in ("--key", "--pass", "--pwd", "--auth", "Pwd"):
        return "improbable"
    if not name.isupper():
        # Engines' flags and log fields use these words freely: `token-healing`, `key=`, `allreduce_pass`.
        is_probable = not suffix and (word == "TOKEN" or (word in ("KEY", "PWD") and bool(prefix)))
        return "probable" if is_probable else "setting"
    return "setting" if words in (["PWD"], ["OLD", "PWD"]) else "probable"


def is_secret_name(name: str) -> bool:
    """Whether a variable, key or flag named `name` is treated as a secret, regardless of its value."""
    return classify_name(name) in ("secret", "probable")


def is_secret_value(name: str, value: str) -> bool:
    """Whether `value` is a secret under `name`. A dummy value is not, nor is a number under an ambiguous name."""
    kind = classify_name(name)
    if kind == "setting" or value.lower() in _DUMMY_VALUES | _AUTHORIZATION_SCHEMES:
        return False
    if kind == "improbable":
        return _CREDENTIAL_VALUE.fullmatch(value) is not None
    # `session_key: session_id` names a field.
    is_field_name = name.islower() and name.endswith("key") and _IDENTIFIER.fullmatch(value)
    return kind == "secret" or not (is_field_name or _NUMBER.fullmatch(value))
