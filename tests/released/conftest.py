import shutil

import pytest

from tests.support.released import extract_release
from tests.support.service import DaemonUnderTest


class ReleasedSite(DaemonUnderTest):
    """The current CLI and daemon on the files of the release."""

    def __init__(self, directory, manifest):
        super().__init__(directory / "home")
        self.directory = directory
        self.manifest = manifest
        self.jobs = manifest["jobs"]

    def start(self, *arguments, **options):
        return super().start(*arguments, **{"cwd": self.directory} | options)

    def get_recorded_reply(self, *arguments):
        return self.manifest["replies"][" ".join(arguments)]


@pytest.fixture(scope="package", params=["with_index", "without_index"])
def site(request, tmp_path_factory):
    """Tests share it, so they only read."""
    directory = tmp_path_factory.mktemp("released")
    with ReleasedSite(directory, extract_release(directory)) as site:
        if request.param == "without_index":
            for path in directory.glob("home/index.sqlite*"):
                path.unlink()
        yield site
    shutil.rmtree(directory)
