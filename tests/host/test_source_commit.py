import subprocess

import pytest

from orchestrator.host.source_commit import get_source_commit


def run_git(directory, *arguments):
    argv = ["git", "-c", "user.name=test", "-c", "user.email=test@example.org", *arguments]
    return subprocess.check_output(argv, cwd=directory, text=True).strip()


@pytest.mark.parametrize("change", [("status",), ("pack-refs", "--all"), ("checkout", "--quiet", "--detach")])
def test_a_checkout_gives_its_head(tmp_path, change):
    run_git(tmp_path, "init")
    run_git(tmp_path, "commit", "--allow-empty", "--message=first")
    run_git(tmp_path, *change)

    assert get_source_commit(tmp_path / "orchestrator") == run_git(tmp_path, "rev-parse", "HEAD")


def test_an_installation_inside_another_repository_gives_only_the_commit_of_its_build(tmp_path):
    run_git(tmp_path, "init")
    run_git(tmp_path, "commit", "--allow-empty", "--message=first")
    (built := tmp_path / "built/orchestrator").mkdir(parents=True)
    (built / "commit.txt").write_text("a" * 40 + "\n")

    assert (get_source_commit(built), get_source_commit(tmp_path / "copied/orchestrator")) == ("a" * 40, None)
