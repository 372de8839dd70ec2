"""Extends FastAPI's OpenAPI document with the error schema, the security scheme and field descriptions."""

import ast
from collections.abc import Iterator
from functools import cache
from itertools import pairwise
from pathlib import Path
from typing import Any

import yaml
from fastapi import FastAPI
from pydantic import TypeAdapter

from orchestrator.api.security_middleware import MAX_BODY_BYTES, REQUEST_BURST, REQUESTS_PER_S
from orchestrator.model import rest

_SCHEMA_PREFIX = "#/components/schemas/"
_DESCRIPTION = (
    "Benchmark disaggregated LLM serving on Slurm. The Unix socket needs no token. On TCP every request "
    "needs a bearer token: a read-only one, or one created with `--full` to submit, cancel and retry. "
    f"A token may send {REQUESTS_PER_S} requests per second after a burst of "
    f"{REQUEST_BURST}. A body is at most {MAX_BODY_BYTES // 2**20} MiB of JSON."
)
_PACKAGE_DIRECTORY = Path(__file__).parent.parent
# The modules that define the API's dataclasses.
_SOURCE_PATTERNS = (
    "model/*.py",
    "api/routes/*.py",
    "report/compare.py",
    "report/differences.py",
    "images/maintenance.py",
)
_EXAMPLE_BODIES = {
    "SubmitRequest": {"recipes": ["/path/to/recipe.yaml"], "cluster": "CLUSTER", "sets": ["benchmark.isl=1024"]},
    "Refs": {"refs": ["JOB", "SWEEP"]},
    "ClusterRequest": {"cluster": "CLUSTER"},
    "QuarantineRequest": {"cluster": "CLUSTER", "nodes": ["NODE"], "reason": "ECC errors"},
    "ClearRequest": {"cluster": "CLUSTER", "nodes": ["NODE"]},
    "GcRequest": {"older_than_s": 30 * 86400, "dry_run": True},
    "Listener": {"address": "8642"},
}
_ERROR_RESPONSE = {
    "description": "An error.",
    "content": {"application/json": {"schema": {"$ref": f"{_SCHEMA_PREFIX}ErrorReply"}}},
}


@cache
def build_openapi_document(app: FastAPI) -> dict[str, Any]:
    document = app.openapi()
    document["info"]["description"] = _DESCRIPTION
    document["security"] = [{"token": []}]
    document["components"]["securitySchemes"] = {"token": {"type": "http", "scheme": "bearer"}}
    for operations in document["paths"].values():
        for operation in operations.values():
            operation["responses"].pop("422", None)
            operation["responses"]["default"] = _ERROR_RESPONSE
            if body := operation.get("requestBody", {}).get("content", {}).get("application/json"):
                body["example"] = _EXAMPLE_BODIES.get(body["schema"]["$ref"].removeprefix(_SCHEMA_PREFIX), {})
    schemas = document["components"]["schemas"]
    del schemas["HTTPValidationError"], schemas["ValidationError"]
    error = TypeAdapter(rest.ErrorReply).json_schema(ref_template=_SCHEMA_PREFIX + "{model}")
    schemas |= error.pop("$defs") | {"ErrorReply": error}
    _add_descriptions(schemas)
    return document


def _add_descriptions(schemas: dict[str, Any]) -> None:
    for class_name, field, text in _iterate_docstrings():
        schema = schemas.get(_SCHEMA_NAMES.get(class_name, class_name), {})
        (schema.get("properties", {}).get(field, {}) if field else schema)["description"] = text
    sections = yaml.load(Path(__file__).with_name("field_descriptions.yaml").read_bytes(), yaml.CSafeLoader)
    for name, schema in schemas.items():
        texts = sections["common"] | sections.get(name, {})
        for field in texts.keys() & schema.get("properties", {}):
            schema["properties"][field].setdefault("description", texts[field])


# Classes that appear in the API only through a subclass, with the name of that subclass.
_SCHEMA_NAMES = {"Submission": "SubmitRequest", "PointResult": "JobPoint", "RunComparison": "ComparisonView"}


def _iterate_docstrings() -> Iterator[tuple[str, str | None, str]]:
    """Yield (class, field or None, docstring). pydantic does not read field docstrings of plain dataclasses."""
    for path in (path for pattern in _SOURCE_PATTERNS for path in _PACKAGE_DIRECTORY.glob(pattern)):
        for node in ast.parse(path.read_bytes()).body:
            if not isinstance(node, ast.ClassDef):
                continue
            if text := ast.get_docstring(node):
                yield node.name, None, text
            for pair in pairwise(node.body):
                match pair:
                    case ast.AnnAssign(target=ast.Name(id=name)), ast.Expr(ast.Constant(str(text))):
                        yield node.name, name, " ".join(text.split())
