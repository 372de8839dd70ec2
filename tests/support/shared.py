"""Reference data that is kept beside the checkout, outside the repository."""

import os
from pathlib import Path

import pytest

CHECKOUT = Path(__file__).resolve().parents[2]


def _find_shared_directory():
    configured_path = os.environ.get("SLURMSERVE_TEST_SHARED")
    candidates = [Path(configured_path)] if configured_path else [CHECKOUT.parent / "shared", CHECKOUT / "shared"]
    return next((directory for directory in candidates if (directory / "recipes").is_dir()), candidates[0])


SHARED = _find_shared_directory()
"""May not exist. Use `shared_path` in a test, and this only to list parameters."""


def get_shared_path(*parts):
    """A path in the reference data. Skips the test, or the module, where that is absent."""
    path = SHARED.joinpath(*parts)
    if not path.exists():
        pytest.skip(f"the reference data has no {path}; see docs/testing.md", allow_module_level=True)
    return path
