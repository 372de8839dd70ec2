import pytest
from packaging.version import Version

from orchestrator.model.versions import parse_release


@pytest.mark.parametrize(
    ("text", "expected"),
    [("1.2.0rc5", "1.2"), ("v0.5.5.post2-cu130", "0.5.5"), ("24.05.3", "24.5.3"), ("0.31.0+cpu", "0.31")],
)
def test_a_suffix_is_ignored(text, expected):
    assert parse_release(text) == Version(expected)


@pytest.mark.parametrize("text", ["", "latest", "nightly-1.2"])
def test_text_without_a_leading_number_has_no_release(text):
    assert parse_release(text) is None
