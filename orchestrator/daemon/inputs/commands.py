"""Extracts the paths that a command line or a script may read, and those that it writes. Pure."""

import re
from collections.abc import Mapping
from functools import lru_cache
from typing import NamedTuple

from orchestrator.planner.expansion import expand_variables

_OUTPUT_OPTION = re.compile(
    r"(?i)(?:.*[_-])?(?:(?:cache|logs?|out|outputs?|results?|tmp|temp|artifacts?|dump|save|export|report)"
    r"(?:[_-]?(?:dir|directory|path|file|filename|root|home|base|json|csv))?"
    r"|(?:download|profiler?|wandb|extensions)[_-]dir|hf_home|workspace_base)"
)
_PATH = r"""("[^"\n]+"|'[^'\n]+'|[^\s"'`;&|<>(),]+)"""
_REDIRECTION = re.compile(rf"(?:(?<![-=])>>?|\b(?:tee|touch|mkdir)(?: +-\w+)* +|(?<!\S)-o +) *{_PATH}")
_OPTION = re.compile(rf"""(?<![\w-])(?:(--[\w-]++)(?:=| +(?!--))|(\w++)=){_PATH}""")
_OPEN_FOR_WRITING = re.compile(r"""open\(\s*("[^"\n]+"|'[^'\n]+')\s*,\s*(?:mode=)?["'][wax]""")
_ASSIGNMENT = re.compile(rf"(?m)(?:^|[\s;])([A-Za-z_]\w*+)={_PATH}")
_DEFAULT_VALUE = re.compile(r"\$\{(\w+):?[-=]([^{}\n]*)\}")
_CHANGE_DIRECTORY = re.compile(rf"\b(?:cd|pushd) +{_PATH}")
_QUOTED_PATH = re.compile(r"""(?=["']([\w~./][\w .+@/-]{0,255})["'])""")
_WORD = re.compile(r"[\w.+@~/-]+")
_IMPORT = re.compile(r"(?:\b(?:from|import)|(?<!\S)-m) +([\w.]+(?: *, *[\w.]+)*)")
_SEARCH_PATH = re.compile(rf"\bPYTHONPATH={_PATH}")
# A wildcard, or a part of a name that is computed at run time: `$n`, `${n}`, `{n}`, `{1..4}`, `%d`.
_WILDCARD = re.compile(r"""\$?\{[^{}\s"']*\}|\$\w+|%\d*[ds]|[*?]""")
_PATTERN_WORD = re.compile(r"[\w.+@~/*-]+")
_SETTING = re.compile(rf"""(?<![\w-])([\w-]++)["']? *[:=] *{_PATH}""")
_PLAN_TOKEN_PATH = re.compile(r"@\{[^}]*\}[\w./-]*")


class CommandReferences(NamedTuple):
    words: frozenset[str]
    """Each may be a path or the name of a variable."""
    quoted_words: frozenset[str]
    arguments: frozenset[str]
    """The values of flags that name no output."""
    patterns: frozenset[str]
    """Globs for the files whose names have a wildcard or are computed: `shard_*.jsonl` for `shard_$n.jsonl`."""
    outputs: frozenset[str]
    working_directories: frozenset[str]
    modules: frozenset[str]
    import_directories: frozenset[str]


@lru_cache(maxsize=4096)
def is_output_option(name: str) -> bool:
    """Whether a variable or flag of this name gives a path to write to: `--output-dir`, `HF_HUB_CACHE`."""
    return _OUTPUT_OPTION.fullmatch(name) is not None


def parse_references(text: str, env: Mapping[str, str]) -> CommandReferences:
    """`env` expands variables, as do the assignments in `text`."""
    names = re.findall(r"\$\{?(\w+)", text)
    text = _DEFAULT_VALUE.sub(lambda match: env.get(match[1]) or match[2], _PLAN_TOKEN_PATH.sub("", text))
    variables = dict(env)
    for name, value in _ASSIGNMENT.findall(text):
        variables[name] = expand_variables(_strip_quotes(value), variables)
    text = expand_variables(text, variables)

    def find_paths(pattern: re.Pattern[str]) -> frozenset[str]:
        return frozenset(map(_strip_quotes, pattern.findall(text)))

    options = [(flag or name, _strip_quotes(value)) for flag, name, value in _OPTION.findall(text)]
    option_outputs = (value for name, value in options if is_output_option(name))
    arguments = frozenset(value for name, value in options if name[:2] == "--" and not is_output_option(name))
    quoted_words = frozenset(_QUOTED_PATH.findall(text))
    working_directories = find_paths(_CHANGE_DIRECTORY)
    words = {*names, *_WORD.findall(text), *quoted_words, *arguments}
    outputs = find_paths(_REDIRECTION).union(find_paths(_OPEN_FOR_WRITING), option_outputs)
    return CommandReferences(
        words=frozenset(words - working_directories),
        quoted_words=quoted_words,
        arguments=arguments,
        patterns=_find_patterns(text) - _find_patterns(" ".join(outputs)),
        outputs=outputs,
        working_directories=working_directories,
        modules=frozenset(name.strip() for names in _IMPORT.findall(text) for name in names.split(",")),
        import_directories=frozenset(path for paths in find_paths(_SEARCH_PATH) for path in paths.split(":")),
    )


def remove_output_settings(text: str) -> str:
    """Return the configuration `text` without the settings that name an output path: `output_dir: runs/a`."""
    return _SETTING.sub(lambda match: "" if is_output_option(match[1]) else match[0], text)


def _find_patterns(text: str) -> frozenset[str]:
    words = _PATTERN_WORD.findall(_WILDCARD.sub("*", text).replace('"*"', "*"))
    # `$HERE/a_*.txt` is looked up as `$(dirname "$0")/a_*.txt` is.
    patterns = (re.sub(r"\*+", "*", word).removeprefix("*/") for word in words if "*" in word)
    # Without a suffix, it is more likely a product, a message or a regular expression.
    return frozenset(glob for glob in patterns if "*" in glob and re.search(r"\.[A-Za-z]\w*$", glob))


def _strip_quotes(word: str) -> str:
    return word.strip("\"'")
