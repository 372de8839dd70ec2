"""Finds secrets and masks them in plans, logs, API responses and reports."""

import os
import re
from collections.abc import Iterator, Mapping
from functools import lru_cache
from itertools import pairwise
lazy import json
lazy from urllib.parse import unquote

from orchestrator.model.secret_names import classify_name, is_secret_name, is_secret_value

MASK = "<redacted>"

# In a command, a setting or a log: `--name value`, `name=value` and `name: value`, with or without quotes.
# A bare `token: ` is prose, or a count of tokens. After a slash, `name:` begins a mount, a port or an image's tag.
_NAME_IN_TEXT = re.compile(r"""(?<![\w-])(?!token: )(?:--[\w-]+["']?,? +|(?<!/)[\w-]+["']?: ?|[\w-]+["']?=)""")
_QUOTED_VALUE = re.compile(r"""'([^\s'][^'\n]{0,4096})'|\\?"((?!\s)(?:[^"\\\n]|\\.){1,4096}?)\\?"(?!\w)""")
_UNQUOTED_VALUE = re.compile(r"""["']?((?:[^\s"'&;)}\\]|\\[^"\n]){1,4096})""")
_VARIABLE_REFERENCE = re.compile(r"\$[A-Z_{(]")
# Names of models, directories and recipes may have a key's prefix, but they are part of a path or consist of short
# words.
_SECRET_BY_CONTEXT = re.compile(
    r"""Bearer +([^\s"']+)|Basic ([A-Za-z0-9+/]{16,}=*)|Signature=([\w%~-]+)"""
    r"""|Authorization: (?:[Tt]oken|Api-?[Kk]ey) +([^\s"']+)|Cookie: [\w-]+=([^\s"';]+)"""
    r"|[?&](?:key|sig)=([\w%.~+/-]{12,})|hooks\.slack\.com/services/([\w/]+)|wandb login +(?:--\w+ +)*(\w{16,})"
    r"""|(?:\bcurl\b[^\n;|]{0,256}? (?:-u|--user) +["']?[^\s:]{0,64}:|\bsshpass -p *["']?"""
    r"""|\b(?:docker|podman|skopeo) login\b[^\n;|]{0,256}? -p +["']?)([^\s"';]+)"""
    r"|://(?=[^\s/@:]*:([^\s/]+)@(?!sha256:))|(?<=://)([\w.-]{20,})(?=(?::[^\s/@]*)?@(?!sha256:))"
    r"|(?:(?<![\w-])|(?<=:-))((?<!/)(?:hf_[A-Za-z0-9]{16,}|sk-(?=[\w-]{0,64}[A-Za-z0-9]{12})[\w-]{16,})"
    r"|gh[pousr]_[A-Za-z0-9]{16,}|(?:nvapi-|github_pat_|glpat-)[\w-]{16,}"
    r"|AKIA[A-Z0-9]{16}\b|eyJ[\w-]{10,}\.[\w.-]+)"
)
"""Secrets that are recognised by their context, or by their issuer's prefix."""
# A shorter value would match ordinary words and numbers, so it is masked only after a secret's name.
_MIN_SECRET_LENGTH = 6
_MIN_PART_LENGTH = 8
CREDENTIAL_PATTERN = re.compile(r"ssc[0-9a-f]{40}")
_CREDENTIAL_LENGTH = 43
_MAX_NAME_LENGTH = 128


def generate_credential() -> str:
    """Return a password for one deployment's etcd or NATS. Its format lets any process recognise and mask it."""
    return f"ssc{os.urandom(20).hex()}"


def _find_secrets(source: object) -> Iterator[str]:
    if isinstance(source, str):
        yield from _find_secrets_in_text(source)
    elif isinstance(source, Mapping):
        for name, value in source.items():
            yield from _find_named_secrets(str(name), value)
            yield from _find_secrets(value)
    elif isinstance(source, list | tuple):
        for flag, value in pairwise(source):
            if isinstance(flag, str) and flag[:2] == "--" and str(value)[:2] != "--":
                yield from _find_named_secrets(flag, value)
        for item in source:
            yield from _find_secrets(item)


def _find_named_secrets(name: str, value: object) -> Iterator[str]:
    if isinstance(value, list | tuple) and is_secret_name(name):
        for item in value:
            yield from _find_named_secrets(name, item)
    elif isinstance(value, str | int) and is_secret_value(name, text := str(value)):
        yield text
        yield from _split_secret(name, text)
        if name.upper().endswith("HEADERS"):
            # A client logs each header of `a=b,c=d` separately, and URL-decoded.
            for header in unquote(text).split(","):
                header_name, _, header_value = header.partition("=")
                if header_value.strip() and (len(header_value) >= 16 or is_secret_name(header_name.upper())):
                    yield from (header_value.strip(), header_value.split()[-1])


def _split_secret(name: str, value: str) -> list[str]:
    """Return the parts that a program may print separately: a line of a PEM key, a list item, a JSON string."""
    if value.startswith("{"):
        parts = re.findall(r'"(?:auth|\w*(?:key|token|secret|password))": *"([^"]+)"', value, re.IGNORECASE)
    else:
        parts = re.split(r"[\n,]" if name.upper().endswith(("KEYS", "TOKENS")) else r"\n", value)
    return [part for part in map(str.strip, parts) if len(part) >= _MIN_PART_LENGTH and part[:5] != "-----"]


def _parse_values(text: str, offset: int) -> set[str]:
    """Return the possible parses of the value at `offset`, with and without backslash escapes."""
    if text.startswith((":?", ":+"), offset - 1):
        return set()
    # `${NAME:-default}`
    offset += text.startswith((":-", ":="), offset - 1)
    if quoted := _QUOTED_VALUE.match(text, offset):
        values = {quoted[1] or quoted[2]}
    elif unquoted := _UNQUOTED_VALUE.match(text, offset):
        # A comma may belong to the value, or separate it from the next field.
        values = {unquoted[1].rstrip(","), unquoted[1].partition(",")[0]}
    else:
        return set()
    # `--api-key $KEY` only refers to the secret.
    if any(value.startswith("--") or (value[:1] == "$" and not (quoted and quoted[1])) for value in values):
        return set()
    values = {value for value in values if not _VARIABLE_REFERENCE.match(value)}
    return values | {re.sub(r"\\(.)", r"\1", value) for value in values}


@lru_cache(maxsize=4096)
def _find_secrets_in_text(text: str) -> tuple[str, ...]:
    secrets = [value for value in map("".join, _SECRET_BY_CONTEXT.findall(text)) if value[0] != "$"]
    for match in _NAME_IN_TEXT.finditer(text):
        if classify_name(name := match[0].rstrip(" =:,\"'")) != "setting":
            for value in _parse_values(text, match.end()):
                secrets += _find_named_secrets(name, value)
    return tuple(secrets)


def _get_escaped_forms(value: str) -> set[str]:
    """Return `value` unescaped, escaped for a JSON string, and escaped for a shell's single quotes."""
    if value.isascii() and value.isprintable() and not any(character in value for character in "\"'\\"):
        return {value}
    in_json = {json.dumps(value, ensure_ascii=ensure_ascii)[1:-1] for ensure_ascii in (True, False)}
    return {value, *in_json, value.replace("'", "'\\''"), value.replace("'", "'\"'\"'")}


class SecretRedactor:
    """Masks generated credentials, and the secrets found in `sources`: environments, commands or recipes.

    It operates on text. `orchestrator.model.masking` applies it to records and to JSON.
    """

    def __init__(self, *sources: object) -> None:
        self.secrets = frozenset(value for source in sources for value in _find_secrets(source))
        """All secrets that were found, including those too short for `values`."""
        long_secrets = {value for value in self.secrets if len(value) >= _MIN_SECRET_LENGTH}
        forms = {form for value in long_secrets for form in _get_escaped_forms(value)}
        self.values = sorted(forms, key=len, reverse=True)
        """The strings that are masked wherever they occur."""
        self.max_secret_bytes = max([_MAX_NAME_LENGTH, *(len(value.encode()) for value in self.values)])
        """The number of bytes that a reader must add around a range to include any secret that overlaps it."""
        short_secrets = sorted(self.secrets - long_secrets, key=len, reverse=True)
        alternatives = "|".join(map(re.escape, short_secrets))
        self._short_pattern = alternatives and (
            rf"""((?<![\w-])([\w-]++)\\?["']?(?:=|: ?|,? +)\\?["']?)({alternatives})(?!\w)"""
        )

    def __call__(self, text: str) -> str:
        for value in self.values:
            text = text.replace(value, MASK)
        if self._short_pattern:
            text = re.sub(self._short_pattern, lambda m: m[1] + MASK if is_secret_name(m[2]) else m[0], text)
        return CREDENTIAL_PATTERN.sub(MASK, text)

    def mask_bytes(self, data: bytes) -> bytes:
        """Replace each secret with asterisks of the same length, preserving log offsets. Not for JSON."""
        for value in map(str.encode, self.values):
            data = data.replace(value, b"*" * len(value))
        if self._short_pattern:
            data = re.sub(
                self._short_pattern.encode(),
                lambda m: m[1] + b"*" * len(m[3]) if is_secret_name(m[2].decode()) else m[0],
                data,
            )
        return re.sub(CREDENTIAL_PATTERN.pattern.encode(), b"*" * _CREDENTIAL_LENGTH, data)

    def is_secret_field(self, name: str, value: object) -> bool:
        """Whether `value` is a known secret, of any length, and `name` is a secret's key or flag."""
        return isinstance(value, str | int) and str(value) in self.secrets and is_secret_name(name)

    def mask_arguments(self, argv: tuple[str, ...]) -> tuple[str, ...]:
        """Mask the argument after each secret's flag."""
        return tuple(
            MASK if flag[:2] == "--" and self.is_secret_field(flag, argument) else argument
            for flag, argument in pairwise(("", *argv))
        )
