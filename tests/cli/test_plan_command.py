"""`slurmserve plan`, with no daemon, Slurm, model or image."""

import json

import pytest
import yaml
from click.testing import CliRunner

from orchestrator.cli.command_group import slurmserve
from tests.support.planning import DISAGGREGATED_ROLES, make_recipe


@pytest.fixture
def run_plan(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)

    def run(documents, *arguments, env=None):
        for name, document in documents.items():
            (tmp_path / name).write_text(yaml.safe_dump(document))
        return CliRunner().invoke(slurmserve, ["plan", *documents, *arguments], env=env, catch_exceptions=False)

    return run


def test_json_has_a_line_for_each_variant_and_goes_on_after_an_error(run_plan):
    oversubscribed = make_recipe(roles={"agg": {"nodes": 1, "workers": 3, "gpus": 4}})
    result = run_plan(
        {"bad.yaml": oversubscribed, "good.yaml": make_recipe(roles=DISAGGREGATED_ROLES)},
        "--json",
        "--set",
        "benchmark.osl=16",
    )

    bad, good = map(json.loads, result.stdout.splitlines())
    assert result.exit_code == 1
    assert bad.keys() == {"recipe", "variant", "error"} and bad["error"].startswith("bad.yaml:")
    assert (good["recipe"], good["variant"], good["nodes"]) == ("good.yaml", "base", 2)
    assert [
        (process["role"], process["worker"], process["node"], len(process["gpus"]))
        for process in good["processes"]
        if process["role"] != "exporter"
    ] == [("etcd", None, 0, 0), ("prefill", 0, 0, 8), ("decode", 0, 1, 8), ("frontend", None, 0, 0)]
    assert good["points"][0].items() >= {"isl": 1024, "osl": 16, "concurrency": 4}.items()
    assert "@{" not in result.stdout


@pytest.mark.parametrize("arguments", [["--json"], ["--verbose"], []])
def test_no_secret_is_shown(run_plan, arguments):
    role = {"nodes": 1, "workers": 1, "env": {"HF_TOKEN": "hf_planted"}, "args": {"api-key": "key-planted"}}
    role["extra_args"] = ["--admin-api-key=x-planted"]
    document = make_recipe(
        roles={"agg": role},
        environment={"HTTPS_PROXY": "http://me:proxy-planted@proxy.example:3128"},
        model={"path": "/models/$SITE_TOKEN"},
        benchmark={
            "type": "custom",
            "command": "MY_TOKEN=inline-planted run --with hf_planted",
            "env": {"MY_PASSWORD": "pl4nt"},
        },
    )

    result = run_plan({"recipe.yaml": document}, *arguments, env={"SITE_TOKEN": "site-planted"})

    assert result.exit_code == 0 and "<redacted>" in result.output
    assert "planted" not in result.output and "pl4nt" not in result.output


def test_a_sweep_shows_how_many_bring_ups_it_needs(run_plan):
    sweep = make_recipe(
        engine={"type": "mocker", "enable_prefix_caching": False},
        roles={"agg": {"nodes": "{nodes}", "workers": 1}},
        benchmark={"isl": "{isl}"},
        sweep={"nodes": [1, 2], "isl": [128, 256, 512]},
    )

    shared, separate = (run_plan({"sweep.yaml": sweep}, *arguments).stdout for arguments in ([], ["--no-reuse"]))

    assert shared.count("sweep.yaml:sweep[") == 6
    assert "6 jobs in 2 allocations, with 2 bring-ups: 3 nodes in all, and at most 2 for one." in shared
    assert "6 jobs in 6 allocations, with 6 bring-ups: 9 nodes in all" in separate
