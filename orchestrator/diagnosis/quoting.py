"""Masks and truncates a log line for display."""

import os
import re

from orchestrator.model.secret_names import is_secret_name
from orchestrator.model.secrets import MASK, SecretRedactor

_MAX_QUOTE_LENGTH = 1000
# A SecretRedactor masks a value everywhere, so it needs certainty. In a quoted line, a false positive is harmless.
_POSSIBLE_SECRET = re.compile(r"\b(?:hf_(?:oauth_)?[A-Za-z0-9]{16,}|sk-[\w-]{16,})|(?<=://)[^\s/]+(?=@(?!sha256:))")
_NAMED_VALUE = re.compile(r"""(?<![\w-])(?!token: )([\w-]+)['"]?(?:=|: ?)['"]?(?=([^\s'",&)}]{6,}))""")


def mask_log_text(text: str) -> str:
    """Mask the secrets of this process's environment, and those found in `text`, which may be another user's."""
    named_secrets = ({name: value} for name, value in _NAMED_VALUE.findall(text) if is_secret_name(name))
    return _POSSIBLE_SECRET.sub(MASK, SecretRedactor(os.environ, text, *named_secrets)(text))


def quote_log_line(text: str) -> str:
    """Return `text` with secrets masked, truncated to `_MAX_QUOTE_LENGTH` characters."""
    text = mask_log_text(text).strip()
    return text if len(text) <= _MAX_QUOTE_LENGTH else text[:_MAX_QUOTE_LENGTH] + "…"
