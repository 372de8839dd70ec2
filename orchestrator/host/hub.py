"""Downloads from the Hugging Face hub."""

from pathlib import Path
from typing import Any

lazy from huggingface_hub import constants, snapshot_download

# The hub's HTTP client passes this timeout to epoll, which raises OverflowError above 24 days.
_MAX_TIMEOUT_S = 24 * 3600


def download_snapshot(repository: str, **options: Any) -> Path:
    """Call `snapshot_download` with `options`, and return the snapshot's directory."""
    constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _MAX_TIMEOUT_S)
    constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _MAX_TIMEOUT_S)
    return Path(snapshot_download(repository, **options))
