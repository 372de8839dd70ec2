"""No route, parameter or `--json` key of release 0.1.0 vanishes or changes its type. Additions pass."""

import copy
import json

import pytest
import yaml

from tests.support.daemon_harness import create_script_recipe
from tests.support.released import extract_release, find_differences, read_manifest
from tests.support.service import DaemonUnderTest
from tests.support.timed_server import run_timed_server

DOCUMENTATION_KEYS = {"description", "summary", "title", "version", "examples", "operationId", "tags"}


def find_schema_differences(expected, actual, location="$"):
    """A list in the document is a set, to which items may be added."""
    if isinstance(expected, dict) and isinstance(actual, dict):
        if "anyOf" in actual and "anyOf" not in expected:
            # A value may become nullable.
            options = [option for option in actual["anyOf"] if option != {"type": "null"}]
            actual = actual | options[0] if len(options) == 1 else actual
        is_property_map = location.endswith(".properties")
        for key in expected.keys() - (set() if is_property_map else DOCUMENTATION_KEYS):
            if key in actual:
                yield from find_schema_differences(expected[key], actual[key], f"{location}.{key}")
            else:
                yield f"{location}.{key} is missing"
    elif isinstance(expected, list) and isinstance(actual, list):
        for item in expected:
            if all(any(find_schema_differences(item, candidate)) for candidate in actual):
                yield f"{location} has lost {item}"
    elif expected != actual:
        yield f"{location} is {actual!r}, not {expected!r}"


def get_required_inputs(document):
    schemas = document["components"]["schemas"]
    fields = {
        (name, field) for name in schemas if name.endswith("Request") for field in schemas[name].get("required", ())
    }
    return fields | {
        (f"{method} {path}", parameter["name"])
        for path, operations in document["paths"].items()
        for method, operation in operations.items()
        for parameter in operation.get("parameters", ())
        if parameter["required"]
    }


def assert_keys_are_kept(expected, actual):
    assert expected and actual
    # A step's variables are data, and the frontend no longer gets this one.
    assert list(find_differences(expected, actual, compare_values=False, ignored_keys=["DYN_TOKENIZER_CACHE"])) == []


def test_the_openapi_document_keeps_all_that_it_had(tmp_path):
    expected = read_manifest()["openapi"]
    with DaemonUnderTest(tmp_path / "home") as service, service.connect_socket() as http:
        actual = http.get("/openapi.json").json()
    assert list(find_schema_differences(expected, actual)) == []
    known = {owner for owner, _ in get_required_inputs(expected)} | expected["components"]["schemas"].keys()
    added = get_required_inputs(actual) - get_required_inputs(expected)
    assert [(owner, name) for owner, name in added if owner in known] == []


@pytest.mark.parametrize(
    ("change", "difference_count"),
    [
        (lambda fields: fields.pop("variant"), 1),
        (lambda fields: fields["nodes"].update(type="string"), 1),
        (lambda fields: fields["state"]["enum"].remove("held"), 1),
        (lambda fields: fields.update(added={"type": "string"}), 0),
    ],
)
def test_the_comparison_finds_a_removal_and_passes_an_addition(change, difference_count):
    expected = read_manifest()["openapi"]
    actual = copy.deepcopy(expected)
    change(actual["components"]["schemas"]["JobView"]["properties"])
    assert len(list(find_schema_differences(expected, actual))) == difference_count


def test_commands_keep_their_json_keys(tmp_path):
    """`submit`, `wait`, `cancel` and `retry` print the objects of `status`, which test_stored_state.py covers."""
    manifest = extract_release(tmp_path)
    prefixes = ("plan", "report", "compare", "gc", "daemon status", "images prune")
    with DaemonUnderTest(tmp_path / "home") as service:
        for command, expected in manifest["replies"].items():
            if command.startswith(prefixes) and expected:
                assert_keys_are_kept(expected, service.json(*command.split(), cwd=tmp_path))
        assert_keys_are_kept(manifest["replies"]["token create grafana"], service.json("token", "create", "new"))


def test_commands_that_need_slurm_keep_their_json_keys(lab, tmp_path):
    manifest = read_manifest()
    recipe = tmp_path / "recipe.yaml"
    recipe.write_text(yaml.safe_dump(create_script_recipe()))
    records = lab.run_json("apply", "-f", recipe, "-o", tmp_path / "outputs")
    applied = [record for record in records if record["status"] == "submitted"]
    lab.run_cli("wait", applied[0]["job"])
    [expected] = (reply for command, reply in manifest["replies"].items() if command.startswith("apply"))
    assert_keys_are_kept(expected, applied)
    assert_keys_are_kept(manifest["replies"]["lab status"], lab.run_json("lab", "status"))

    finding = lab.run_json("check", recipe, "--set", "no_such_key=1", check=False)[0]
    assert finding.keys() >= manifest["openapi"]["components"]["schemas"]["Finding"]["properties"].keys()


def test_bench_keeps_its_json_keys(tmp_path, tokenizer_dir):
    options = ("--model", "m", "--tokenizer", tokenizer_dir, "--isl", 32, "--osl", 8, "--concurrency", 2)
    with DaemonUnderTest(tmp_path / "home") as service, run_timed_server() as server:
        server.count_tokens = lambda text: len(text) // 4
        process = service.start("bench", server.url, *options, "--json", cwd=tmp_path)
        output, _ = process.communicate()
    assert_keys_are_kept(read_manifest()["replies"]["bench"], [json.loads(output)])
