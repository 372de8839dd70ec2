"""From a squash file, through its import and inspection in a real container, to a finding."""

from tests.support.image_cache import ImageCacheHarness
from tests.support.images import (
    build_layer,
    build_python_layer,
    build_shell_layer,
    get_site_packages,
    write_squash_file,
)
from tests.support.recipes import SCHEMA_2, CheckRun, find_line_number

# Dynamo's frontend and SGLang worker, each with the few flags that the recipe brings.
PARSER = """\
import argparse
parser = argparse.ArgumentParser()
for name in "{}".split():
    parser.add_argument("--" + name, nargs="?")
parser.add_argument("--tp-size", type=int)
def parse_args(*_):
    return parser.parse_args()
"""
WORKER_FLAGS = (
    "model-path served-model-name host port nccl-port enable-metrics request-plane dump-config-to "
    "disaggregation-mode disaggregation-bootstrap-port"
)


def test_flags_are_checked_once_the_image_is_imported(tmp_path):
    files = {
        f"{get_site_packages()}/sglang/__init__.py": "",
        "etc/environment": "PATH=/usr/local/bin:/bin\n",
        f"{get_site_packages()}/dynamo/sglang/args.py": PARSER.format(WORKER_FLAGS),
        f"{get_site_packages()}/dynamo/frontend/main.py": PARSER.format("http-port"),
    }
    image = write_squash_file(tmp_path / "engine.sqsh", build_shell_layer(), build_python_layer(), build_layer(files))
    text = SCHEMA_2.replace("engine:1", str(image)).replace("benchmark:", "      tp-sise: 8\nbenchmark:")
    (recipe := tmp_path / "r.yaml").write_text(text + "frontend: {enable_multiple_frontends: false}\n")
    (tmp_path / "configs").mkdir()
    cache = ImageCacheHarness(tmp_path)

    before = CheckRun(recipe, "--cluster", cache.cluster_file)
    assert before.findings == []
    assert "is not imported yet" in before.unchecked

    cache.run_cli("import", image)
    after = CheckRun(recipe, "--cluster", cache.cluster_file)
    assert (after.exit_code, after.rules) == (1, {("unknown-flag", "error")}), after.unchecked
    finding = after.get_finding("unknown-flag")
    assert (finding["line"], finding["fix"]) == (find_line_number(text, "tp-sise"), "Did you mean `--tp-size`?")
