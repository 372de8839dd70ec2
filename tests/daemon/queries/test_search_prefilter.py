import random
import re

import pytest

from orchestrator.daemon.queries.search_prefilter import find_required_words


@pytest.mark.parametrize(
    ("pattern", "expected"),
    [
        (rb"(WARN|ERROR).* [0-9]+ s$", [b"WARN", b"ERROR"]),
        (rb"(?:longer)?out of memory\b", [b"memory"]),
        (rb"retries?|\d+", [b"retrie", b""]),
        (rb"\x41BC", [b""]),
        (rb"[[:alpha:]abc]", [b""]),
    ],
)
def test_the_longest_required_words_are_selected(pattern, expected):
    assert find_required_words(pattern) == expected


def test_every_match_contains_a_required_word():
    generator, match_count = random.Random(0), 0
    fragments = rb"a b ab ba ( (?: ) ) | ? * + {0,2} {2} . [ab] [^a] \w \| \( \\".split()
    for _ in range(5000):
        pattern = b"".join(generator.choices(fragments, k=generator.randint(1, 7)))
        try:
            matches = re.finditer(pattern, bytes(generator.choices(b"aabbc|(", k=30)))
        except re.PatternError:
            continue
        words = find_required_words(pattern)
        for match in matches:
            assert any(word in match[0] for word in words), pattern
            match_count += all(words)
    assert match_count > 500
