import os
import subprocess
import sys

import pytest

from orchestrator.images.staging import build_staging_argv, stage_model


def read_files(directory):
    return {str(p.relative_to(directory)): p.read_text() for p in directory.rglob("[!.]*") if p.is_file()}


def test_copies_through_links_and_then_only_what_changed(tmp_path):
    source, target = tmp_path / "snapshot", tmp_path / "local/model"
    (source / "sub").mkdir(parents=True)
    (tmp_path / "blob").write_text("weights")
    (source / "a.safetensors").symlink_to("../blob")
    (source / "sub/b.json").write_text("{}")
    (source / "old.safetensors").write_text("old")

    assert stage_model(source, target) == (3, 12)
    assert read_files(target) == read_files(source)
    assert not (target / "a.safetensors").is_symlink()
    assert stage_model(source, target) == (0, 0)

    (target / "theirs").write_text("kept")
    (source / "old.safetensors").unlink()
    (source / "sub/b.json").write_text("[]")
    os.utime(source / "sub/b.json", (1, 1))
    os.truncate(target / "a.safetensors", 3)
    assert stage_model(source, target) == (2, 9)
    assert read_files(target) == read_files(source) | {"theirs": "kept"}


def test_an_edit_within_the_same_second_is_copied(tmp_path):
    file = tmp_path / "model/config.json"
    file.parent.mkdir()
    for index in range(2):
        file.write_text(str(index))
        os.utime(file, ns=(0, 10**9 + index * 10**6))
        stage_model(file.parent, tmp_path / "local")
        assert (tmp_path / "local/config.json").read_text() == str(index)


def test_files_of_another_program_are_used_if_equal_and_never_changed(tmp_path, monkeypatch):
    source, target = tmp_path / "model", tmp_path / "local"
    for directory in (source, target):
        directory.mkdir()
        (directory / "a.safetensors").write_text("weights")
    (source / "config.json").write_text("{}")

    assert stage_model(source, target) == (1, 2)
    with monkeypatch.context() as patch:
        patch.setattr("filecmp.cmp", lambda *_, **__: pytest.fail("the weights were read again"))
        assert stage_model(source, target) == (0, 0)

    (source / "a.safetensors").write_text("other weights")
    with pytest.raises(FileExistsError, match=r"a\.safetensors differs from .*stage_dir"):
        stage_model(source, target)
    (source / "a.safetensors").rename(source / "b.safetensors")
    with pytest.raises(FileExistsError, match="an engine would load it"):
        stage_model(source, target)
    assert read_files(target) == {"a.safetensors": "weights", "config.json": "{}"}

    assert stage_model(source, source) == (0, 0)
    assert sorted(os.listdir(source)) == ["b.safetensors", "config.json"]


def test_concurrent_jobs_on_a_node_copy_once(tmp_path):
    (tmp_path / "model").mkdir()
    for index in range(40):
        (tmp_path / f"model/{index}").write_bytes(bytes(100_000))
    argv = build_staging_argv(sys.executable, str(tmp_path / "model"), str(tmp_path / "local"))
    jobs = [subprocess.Popen(argv, stdout=subprocess.PIPE, text=True) for _ in range(4)]
    assert sum(job.communicate()[0].count("copied ") for job in jobs) == 40


def test_a_missing_model_fails_without_a_traceback(tmp_path):
    argv = build_staging_argv(sys.executable, str(tmp_path / "typo"), str(tmp_path / "local"))
    result = subprocess.run(argv, capture_output=True, text=True)
    assert result.returncode == 1
    assert result.stderr.startswith("ERROR: the model could not be staged")
