from concurrent.futures import ThreadPoolExecutor

import pytest

from orchestrator.host.outputs import claim_output_directory


@pytest.mark.parametrize("has_earlier_job", [False, True])
def test_concurrent_claims_share_one_directory_and_keep_an_earlier_jobs_files(tmp_path, has_earlier_job):
    def claim_and_write(directory, name):
        claim_output_directory(directory, "abcdefgh")
        (directory / name).touch()

    with ThreadPoolExecutor(2) as pool:
        for slurm_id in range(50):
            directory = tmp_path / str(slurm_id)
            if has_earlier_job:
                directory.mkdir()
                (directory / "result.json").touch()
            list(pool.map(claim_and_write, [directory] * 2, ["daemon", "supervisor"]))

            assert sorted(path.name for path in directory.glob("[!.]*")) == ["daemon", "supervisor"]
            assert (tmp_path / f"{slurm_id}.before-abcdefgh/result.json").exists() == has_earlier_job
    assert not list(tmp_path.glob(".*"))
