"""Generic patterns of error messages. Patterns for specific programs are in the rule catalogue."""

import re
from functools import lru_cache

EXCEPTION = re.compile(r"(?:[A-Za-z_][\w.]*)?(?:Error|Exception|Interrupt|Exit)(?:\([\w.]+\))?(?::|$)")
ANY_EXCEPTION_NAME = re.compile(r"(?:\w+\.)*(?:[A-Z]\w+|error|timeout|gaierror|herror)(?:: |:?$)")
NATIVE_ERROR = re.compile(
    # pip and uv mark a failure with a multiplication sign.
    r"\s*what\(\): |\s*\xd7 |.{0,200}\bpanicked at |panic: |fatal error: |Assertion failed: "
    r"|.{0,300}[:\]] Assertion .* failed"
    r"|\s+traceback +: Signal |srun: error: Unable to (?:create|allocate|confirm) "
    r"|(?:[\w./-]+|.{1,40} -m \S+|\w+ \w+): error: (?:argument|unrecognized|the following|ambiguous|invalid)"
)
HEADING = re.compile(r"panicked at \S+:$|^Last error:$|^╭─+ Error ─")
FAILURE = re.compile(
    r"(?<![\w=/.'-])(?:errors?|fail(?:s|ed|ure)?|fatal|cannot|can't|could ?n[o']t|unable to|not found"
    r"|no such|denied|refused|invalid|illegal|time[d ]+out|exception|abort(?:ed|ing)?|unsupported"
    r"|not supported|mismatch(?:ed)?|exceed(?:s|ed)|out of memory|corrupt(?:ed)?|insufficient|not enough"
    r"|not defined|unrecognized|unknown (?:flag|option|command|argument)|does not exist"
    r"|unreachable|not permitted|too (?:many|large|long)|exhausted|unavailable|not available"
    r"|non-zero status|truncated|incompatible|malformed|overflow|not allowed|supports only|only supports)(?![\w=/-])",
    re.IGNORECASE,
)
TOLERATED = re.compile(
    r"fall(?:ing|s)?[ -]?back|\bignor(?:e|ed|ing)\b|\bskip|retrying|will (?:retry|use|be |not be|try)"
    r"|\bdisabl(?:ed|ing)|deprecat|optional|continu(?:e|ing)\b|\binstead\b(?! of \d)|using (?:the )?default"
    r"|\b(?:can|may) (?:cause|lead)"
    r"|defaulting|non-?fatal|not fatal|harmless|is expected|proceeding|\btrying (?:the|another|again|port)"
    r"|\b0 (?:failed|errors)|(?:failed|errors?|invalid)[\w ]{0,12}[:=] *0(?:\.0+)?\b(?![.x])",
    re.IGNORECASE,
)
CHAIN = ("During handling of the above exception", "The above exception was the direct cause")
# These are routinely raised and caught in lookups, so the next exception of the chain is more informative.
CONTROL_FLOW = re.compile(r"(?:KeyError|StopIteration|StopAsyncIteration|_?queue\.Empty|AttributeError|IndexError)\b")
# A bare timeout does not name the operation. The exception that wraps it does.
BARE_TIMEOUT = re.compile(r"[\w.]*(?:TimeoutError|\.timeout|\.Timeout)(?::[a-z .:()]{0,50})?$", re.IGNORECASE)
SENTENCE = re.compile(r"(?!.*\d%)\S+ .*[a-z]{3}")
"""Text that is not a progress bar."""
ADVICE = re.compile(r"(?:[\w-]+: error: +)?(?:If|Please|Try|See|Consider|You (?:can|may)|Hint:) ")
SYSTEM_ERROR = re.compile(
    r": (?:\[Errno \d+\] )?(?:No such (?:file|device)|Permission denied|(?:command )?not found"
    r"|Operation not permitted|Input/output error|Invalid argument|Read-only file system|Cannot allocate memory)"
    r"|non-zero status:|not found \(required by|cannot open shared object|cannot execute"
    r"|^\S+\.(?:c|cc|cpp|cu):(?:\w+:)?\d+: |^\S+: line \d+: "
)
"""Error messages of shells and C libraries, which have no log level."""
COMPILER_ERROR = re.compile(
    r"\S(?::\d+|\(\d+\)|, line \d+|\"\)+)[:;] *(?:\w+ )?(?:error|fatal)\b(?: #[\w-]+)? *:"
    r"|^\s*(?:\S*/)?(?:[\w+.-]+:? (?:fatal |internal compiler )?(?:error|fatal) *:|CMake Error|error\[E\d+\]:)"
    r"|\bld(?:\.\w+)?: (?!warning|skipping|.*: in function)|undefined reference to|multiple definition of"
)
"""The error formats of gcc, clang, nvcc, ptxas, MLIR, rustc, CMake and linkers."""
RESPONSE_BODY = re.compile(r"""["'](?:message|detail|error|msg)["']: ?["'\[{]|(?i:response|body)(?: text)?: \S""")
_NOTABLE = re.compile(r"error|warning|exception|interrupt|exit|traceback|fall(?:ing)? ?back|continuing|ignoring", re.I)
_DIGIT_MASK = str.maketrans("023456789", "1" * 9)
_ERROR_PREFIX = re.compile(
    r"\s*(?:what\(\): +|[\w.]*(?:Error|Exception)\w*: |(?i:error|fatal): |\[[\w-]+\] ?|Assertion failed: )*"
)
_NO_REASON = re.compile(
    r"(?:(?:(?:failed|unable) to|could ?n[o']t|error (?:in|while|during)) (?!find|locate)(?:[^\s:]+ ){0,6}[^\s:]+"
    r"|(?:[^\s:]+ ){1,6}(?:failed|failure|exited|returned))"
    r"(?:[.,:]? ?(?:with )?(?:(?:error|exit|code|status|ret|rc|return|value)[ :=]*){0,3}(?:-?\d+|/\S+))?"
    r"[.!]?(?: \(\S+:\d+\))?$"
    r"|.*\b(?:(?:see|check)(?: the)? (?:\w+ ){0,2}(?:above|logs?)\b|due to a previous error)",
    re.IGNORECASE,
)
_REQUEST_COUNTS = re.compile(r"Successful requests: +(\d{1,12})\nFailed requests: +(\d{1,12})$")
_MAX_SENTENCE_LENGTH = 400
_WORD = re.compile(r"[a-z]{4,}")
_STOP_WORDS = re.compile(
    r"error|fail|could|cannot|unable|warn|invalid|with|from|while|this|that|such|python|load|open|file|model"
    r"|create|start|init|request|found"
)


def is_routine(message: str) -> bool:
    """Whether `message` has none of the forms of an error. Most lines differ only in digits, and share a result."""
    return _is_routine_template(message.translate(_DIGIT_MASK))


@lru_cache(maxsize=8192)
def _is_routine_template(template: str) -> bool:
    forms = (_NOTABLE, FAILURE, SYSTEM_ERROR, COMPILER_ERROR, RESPONSE_BODY)
    return not (any(form.search(template) for form in forms) or NATIVE_ERROR.match(template))


def _strip_error_prefix(message: str) -> str:
    return _ERROR_PREFIX.sub("", message, count=1)


def lacks_reason(message: str) -> bool:
    """Whether `message` only names the operation that failed, or refers to other lines."""
    return _NO_REASON.match(_strip_error_prefix(message)[:_MAX_SENTENCE_LENGTH]) is not None


def states_reason(message: str) -> bool:
    """Whether `message` is a sentence that describes the fault."""
    return _strip_error_prefix(message).count(" ") >= 4 and not lacks_reason(message)


def has_few_failed_requests(previous_message: str, message: str) -> bool:
    """Whether the two lines of a benchmark's summary count under one failed request per 100 successful ones."""
    counts = _REQUEST_COUNTS.match(f"{previous_message}\n{message}")
    return counts is not None and 100 * int(counts[2]) < int(counts[1])


def extract_topics(message: str) -> set[str]:
    """Return the significant words of `message`, for testing whether two messages have the same subject."""
    return {word for word in _WORD.findall(_strip_error_prefix(message).lower()) if not _STOP_WORDS.match(word)}
