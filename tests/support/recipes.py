"""Small recipes to load, plan and check."""

import json
import struct
from pathlib import Path

from click.testing import CliRunner

from orchestrator.cli.command_group import slurmserve
from orchestrator.config.recipes import Rejected, load_text

SCHEMA_1 = """\
name: old
model: {path: /models/m, container: "engine:1", precision: fp8}
resources:
  gpu_type: h100
  gpus_per_node: 8
  prefill_nodes: 1
  prefill_workers: 1
  decode_nodes: 1
  decode_workers: 1
backend:
  decode_environment:
    LEVEL: "1"
  sglang_config:
    prefill:
      tp-size: 8
    decode:
      tp-size: 8
benchmark:
  type: sa-bench
  isl: 1024
  osl: 1024
  concurrencies: 4x8
"""

SCHEMA_2 = """\
schema: 2
name: new
model: {path: /models/m, container: "engine:1", precision: fp8}
resources: {gpu_type: h100, gpus_per_node: 8}
engine: sglang
dynamo: {install: false}
roles:
  prefill:
    nodes: 1
    workers: 1
    args:
      tp-size: 8
  decode:
    nodes: 1
    workers: 1
    args:
      tp-size: 8
benchmark:
  type: sa-bench
  isl: 1024
  osl: 1024
  concurrencies: [4, 8]
"""


def load_variants(text, *sets, **options):
    return list(load_text(text, name="r.yaml", sets=sets, **options))


def load_variant(text, *sets, **options):
    (variant,) = load_variants(text, *sets, **options)
    if isinstance(variant, Rejected):
        raise variant.error
    return variant


def get_load_error(text, *sets, **options):
    (variant,) = load_variants(text, *sets, **options)
    assert isinstance(variant, Rejected)
    return str(variant.error)


def make_family(base, overrides):
    """Return a recipe file with `base` and `overrides`."""
    return "base:\n" + "".join(f"  {line}\n" for line in base.splitlines()) + overrides


def find_line_number(text, fragment):
    """Return the number of the last line that contains `fragment`."""
    return max(number for number, line in enumerate(text.splitlines(), 1) if fragment in line)


def run_cli(*arguments, env=None):
    return CliRunner().invoke(slurmserve, list(map(str, arguments)), env=env, catch_exceptions=False)


class CheckRun:
    """One run of `slurmserve check --json`."""

    def __init__(self, *arguments, env=None):
        result = run_cli("check", "--json", *arguments, env=env)
        self.exit_code, self.unchecked = result.exit_code, result.stderr
        self.findings = [json.loads(line) for line in result.stdout.splitlines()]
        self.rules = {(finding["rule"], finding["severity"]) for finding in self.findings}

    def get_finding(self, rule):
        return next(finding for finding in self.findings if finding["rule"] == rule)


def check_recipe(directory, *sets, text=SCHEMA_2, cluster=None, arguments=(), env=None):
    """Checks a recipe, changed by `sets`, against a cluster with these keys."""
    (directory / "r.yaml").write_text(text)
    (directory / "c.yaml").write_text(json.dumps({"jobs_dir": str(directory / "site/jobs"), **(cluster or {})}))
    edits = [argument for text in sets for argument in (("--set", text) if "=" in text else ("--unset", text))]
    return CheckRun(directory / "r.yaml", "--cluster", directory / "c.yaml", *edits, *arguments, env=env)


def write_checkpoint(directory, *, gib=0, **config):
    """Write a model directory whose two sparse shards total `gib` GiB."""
    directory = Path(directory, "model")
    directory.mkdir()
    (directory / "config.json").write_text(json.dumps(config))
    names = [f"model-0000{number}-of-00002.safetensors" for number in (1, 2)]
    size = (gib << 29) or 1024
    for name in names:
        tensor = {"dtype": "U8", "shape": [size], "data_offsets": [0, size]}
        header = json.dumps({"__metadata__": {"format": "pt"}, name: tensor}).encode()
        with open(directory / name, "wb") as file:
            file.write(struct.pack("<Q", len(header)) + header)
            file.truncate(8 + len(header) + size)
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": {n: n for n in names}}))
    return directory
