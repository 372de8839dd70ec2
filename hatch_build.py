"""Records the checkout's commit in each wheel and source distribution, for `--version` and the power manifest."""

import runpy
import tempfile
from pathlib import Path

from hatchling.builders.hooks.plugin.interface import BuildHookInterface


class CommitHook(BuildHookInterface):
    def initialize(self, version, build_data):
        # An editable installation reads its checkout, and a source distribution has the file already.
        if version == "editable" or not Path(self.root, ".git").exists():
            return
        commit = runpy.run_path(f"{self.root}/orchestrator/host/source_commit.py")["get_source_commit"]()
        self._directory = tempfile.TemporaryDirectory()
        path = Path(self._directory.name, "commit.txt")
        path.write_text(f"{commit or ''}\n")
        build_data["force_include"][str(path)] = "orchestrator/commit.txt"
