import yaml
from click.testing import CliRunner

from orchestrator.cli.commands.migrate import command
from tests.support.daemon_harness import create_script_recipe


def test_migrate_replaces_no_other_file_and_can_be_repeated(tmp_path):
    source, output = tmp_path / "old.yaml", tmp_path / "new.yaml"
    source.write_text(yaml.safe_dump(create_script_recipe()))
    output.write_text("name: another recipe\n")

    def run_migrate():
        return CliRunner().invoke(command, [str(source), "--output", str(output)])

    refused = run_migrate()
    assert (refused.exit_code, output.read_text()) == (1, "name: another recipe\n")
    assert "exists with other content" in refused.stderr
    output.unlink()
    assert [run_migrate().exit_code, run_migrate().exit_code] == [0, 0]
    assert yaml.safe_load(output.read_text())["name"] == "script"
