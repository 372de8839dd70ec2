"""Rules out blocks of a coloured log before their escape codes are removed, which costs more than the search itself."""

import re

import hyperscan

_MAX_WORD_BYTES = 32
_COMPLETE_CODE = rb"\x1b\[[0-?]*[@-\x7f]"
# Matches where codes split a word, or an escape byte starts no complete code. Loggers colour only whole words.
_IRREGULAR_CODE = rb"\A(?:[^\x1b]|%(code)s)*(?:\w(?:%(code)s)+\w|\x1b[^\[]|\x1b\[[0-?]*[^0-\x7f])" % {
    b"code": _COMPLETE_CODE
}
# An atom or a parenthesis, and its quantifier. Flags and rarer escapes are not tokens.
_TOKEN = re.compile(
    rb"(\\[\WdDwWsSbB]|\[\^?+(?:\\[\WdDwWsS]|[^\\\[\]])+\]|\((?:\?:|(?![?*]))|[^\\\[({?*+])"
    rb"((?:[?*+]|\{\d+,?\d*\})\??)?"
)
_WORD_BYTE = re.compile(rb"\w")


def compile_prefilter(pattern: str, *, is_regex: bool, ignore_case: bool) -> hyperscan.Database | None:
    """Return a database that matches coloured lines if `pattern` may match them without their codes.

    Return None if `pattern` can match without any particular word.
    """
    words = find_required_words(pattern.encode() if is_regex else re.escape(pattern.encode()))
    if not all(words):
        return None
    database = hyperscan.Database()
    flags = [0, *[hyperscan.HS_FLAG_CASELESS * ignore_case] * len(words)]
    database.compile(expressions=[_IRREGULAR_CODE, *words], flags=flags)
    return database


def find_required_words(pattern: bytes) -> list[bytes]:
    """Return strings of word characters, one of which is in every match of the valid regular expression `pattern`.

    One is empty if a match needs none, or `pattern` is not understood.
    """
    tokens = _TOKEN.findall(pattern)
    if b"".join(atom + quantifier for atom, quantifier in tokens) != pattern:
        return [b""]
    # For each open group: the words of its finished branches, and the choices for its current branch.
    groups: list[tuple[list[bytes], list[list[bytes]]]] = [([], [])]
    word, words = b"", [b""]
    for atom, quantifier in (*tokens, (b")", b"")):
        if _WORD_BYTE.fullmatch(atom) and not quantifier:
            word += atom
            continue
        words, choices = groups[-1]
        choices.append([word[:_MAX_WORD_BYTES]])
        word = b""
        if atom.startswith(b"("):
            groups.append(([], []))
        elif atom in (b"|", b")"):
            words += max(choices, key=lambda choice: min(map(len, choice)))
            choices.clear()
        if atom == b")":
            groups.pop()
            if groups and quantifier[:1] in (b"", b"+"):
                groups[-1][1].append(words)
    return words
