"""Compiles a user's regular expression for Hyperscan, which matches in linear time.

Compiling can take minutes and cannot be interrupted, so it runs in a child process: this module's `__main__`.
"""

import re
import sys

import hyperscan

from orchestrator.host.base import HostUnreachableError
from orchestrator.host.local import LocalHost
from orchestrator.model.errors import UsageError

_COMPILE_TIMEOUT_S = 10.0
# Matches escapes and character classes too, so that the group captures only a `$` that is an anchor.
_END_ANCHOR = re.compile(r"\\Q.*?(?:\\E|\Z)|\\.|\[\^?\]?(?:\[:\w+:\]|\\.|[^\]\\])*+\]|(\$)")


async def compile_pattern(pattern: str, *, is_regex: bool, ignore_case: bool) -> hyperscan.Database:
    """Raises UsageError for a pattern that is invalid or too complex."""
    flags = hyperscan.HS_FLAG_CASELESS * ignore_case
    if not is_regex or set(pattern).isdisjoint(r"\^$.|?*+()[]{}"):
        database = hyperscan.Database()
        database.compile(expressions=[pattern.encode()], flags=flags, literal=True)
        return database
    # A line may end with CRLF.
    pattern = _END_ANCHOR.sub(lambda match: r"\r?$" if match[1] else match[0], pattern)
    argv = [
        sys.executable,
        "-I",
        "-m",
        __name__,
        str(flags | hyperscan.HS_FLAG_MULTILINE | hyperscan.HS_FLAG_ALLOWEMPTY),
    ]
    try:
        result = await LocalHost().run_command(argv, stdin=pattern.encode(), timeout_s=_COMPILE_TIMEOUT_S)
    except HostUnreachableError:
        problem = f"the pattern is too complex to compile in {_COMPILE_TIMEOUT_S:g} s"
        raise UsageError(problem, hint="Use smaller repeat counts.") from None
    if result.status:
        hint = "The syntax is PCRE's, without backreferences and lookaround. A backslash escapes a special character."
        raise UsageError(f"the pattern is not valid: {result.stderr.strip().rstrip('.')}", hint=hint)
    database = hyperscan.loadb(bytes.fromhex(result.stdout), hyperscan.HS_MODE_BLOCK)
    database.scratch = hyperscan.Scratch(database)
    return database


def _print_compiled_pattern(pattern: bytes, flags: int) -> None:
    database = hyperscan.Database()
    try:
        database.compile(expressions=[pattern], flags=flags)
    except hyperscan.error as error:
        sys.exit(str(error))
    print(hyperscan.dumpb(database).hex())


if __name__ == "__main__":
    _print_compiled_pattern(sys.stdin.buffer.read(), int(sys.argv[1]))
