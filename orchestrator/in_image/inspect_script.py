"""Describes the Python that runs it: package versions, and the argument parsers of engines and frontends.

It runs inside an image, with no GPU and without slurmserve, as `python3 SCRIPT OUTPUT SPECS [PROGRAM...]`, so
it uses only the standard library of Python 3.8. OUTPUT is a JSON file, or `-` for standard output. SPECS is a
JSON list of the plug-ins' InspectionSpec. Without a PROGRAM, all programs in SPECS are inspected.
"""

from __future__ import annotations

import argparse
import ast
import asyncio
import glob
import importlib
import importlib.metadata
import importlib.util
import inspect
import json
import multiprocessing
import os
import re
import sys
import time
from typing import Any

# The libraries whose versions are recorded in addition to those that SPECS names.
SHARED_DISTRIBUTIONS = (
    "torch|transformers|triton|flashinfer.*|nixl.*|mooncake.*|deep-ep|deep-gemm|nvidia-nccl.*|lmcache|aiperf"
)
UNKNOWN_FLAG = "--no-such-flag-exists"
TIMEOUT_S = 300


class FinalParserReached(BaseException):
    """Aborts a program's start-up at the parser that rejects all remaining arguments."""


def record_parsers(function: Any, program: dict[str, Any]) -> list[Any]:
    """Return the parsers that a command line passes through, in order. Dynamo's forward unknown flags."""
    parsers: list[Any] = []
    parser_class: Any = argparse.ArgumentParser
    originals = parser_class.parse_known_args, parser_class.parse_args

    def parse_known_args(parser: Any, *args: Any, **kwargs: Any) -> Any:
        parsers.append(parser)
        return originals[0](parser, *args, **kwargs)

    def parse_args(parser: Any, *args: Any, **kwargs: Any) -> Any:
        parsers.append(parser)
        raise FinalParserReached

    parser_class.parse_known_args, parser_class.parse_args = parse_known_args, parse_args
    sys.argv = [program["name"], UNKNOWN_FLAG]
    try:
        result = function([UNKNOWN_FLAG]) if inspect.signature(function).parameters else function()
        if inspect.iscoroutine(result):
            asyncio.run(result)
    except FinalParserReached:
        return parsers
    except (SystemExit, ValueError):
        if parsers and program["rejects_leftovers"]:
            return parsers
        raise
    finally:
        parser_class.parse_known_args, parser_class.parse_args = originals
    raise RuntimeError("it accepts any flag")


def import_first(*candidates: str) -> Any:
    failures = []
    for candidate in candidates:
        module, name = candidate.split(":")
        try:
            return getattr(importlib.import_module(module), name)
        except (ImportError, AttributeError) as error:
            failures.append(error)
    raise failures[0]


def accepts_value(convert: Any, text: str) -> bool:
    try:
        convert(text)
    except Exception:
        return False
    return True


def get_value_kind(convert: Any) -> str:
    if convert in (int, float):
        return str(convert.__name__)
    # Call another converter only if its name suggests a number: an arbitrary one could open a file.
    is_numeric = re.search(r"(^|_)(int|float)(_|$)", getattr(convert, "__name__", ""))
    return "number" if is_numeric and accepts_value(convert, "1") and not accepts_value(convert, "x") else ""


def get_removal_message(parser: Any, action: Any) -> str:
    """Return the help of a flag that exists only to report its removal, or an empty string."""
    if not re.search("Deprecated|Removed", type(action).__name__):
        return ""
    try:
        action(parser, argparse.Namespace(), None, action.option_strings[0])
    except (ValueError, SystemExit, argparse.ArgumentError):
        return str(action.help or "it has been removed") if action.nargs == 0 else ""
    except Exception:
        return ""
    return ""


def normalizes_case(convert: Any) -> bool | None:
    """Return whether `convert` normalizes case and dashes before a choice is compared. None if unknown."""
    if convert in (None, str, int):
        return False
    return True if getattr(convert, "__name__", "") in ("<lambda>", "lower", "upper") else None


def describe_parser(parser: Any) -> dict[str, Any]:
    flags = [
        {
            "names": action.option_strings,
            "nargs": action.nargs,
            "kind": get_value_kind(action.type),
            "choices": [str(c) for c in action.choices or ()] if normalizes_case(action.type) is not None else [],
            "folds": bool(action.choices and normalizes_case(action.type)),
            "refusal": get_removal_message(parser, action),
        }
        for action in parser._actions
        if action.option_strings
    ]
    flexible = any(cls.__name__ == "FlexibleArgumentParser" for cls in type(parser).__mro__)
    return {"abbreviations": parser.allow_abbrev, "flexible": flexible, "flags": flags}


def inspect_program(program: dict[str, Any]) -> dict[str, Any]:
    """Return the parsers of `program`, a ProgramSpec, or the error that loading them raised."""
    try:
        function = import_first(*program["parser_functions"])
        if program["parser_classes"]:
            parsers = [function(import_first(*program["parser_classes"])())]
        else:
            parsers = record_parsers(function, program)
        return {"parsers": [describe_parser(parser) for parser in parsers]}
    except (Exception, SystemExit) as error:
        missing = error.name if isinstance(error, ModuleNotFoundError) else None
        return {"error": f"{type(error).__name__}: {error}"[:300], "missing": missing or ""}


def send_inspections(programs: list[dict[str, Any]], pipe: Any) -> None:
    os.dup2(2, 1)  # Engines log to standard output.
    for program in programs:
        pipe.send((program["name"], inspect_program(program)))
    os._exit(0)  # An engine's import may leave threads behind.


def inspect_packages(programs_by_package: dict[str, list[dict[str, Any]]]) -> dict[str, Any]:
    """Inspect each package's programs in one child process, which imports the package only once."""
    results: dict[str, Any] = {}
    children = []
    context = multiprocessing.get_context("fork")
    for package, programs in programs_by_package.items():
        names = [program["name"] for program in programs]
        if importlib.util.find_spec(package) is None:
            results.update({name: {"error": f"{package} is missing", "missing": package} for name in names})
            continue
        results.update({name: {"error": "its import crashed or did not end"} for name in names})
        receiver, sender = context.Pipe(duplex=False)
        child = context.Process(target=send_inspections, args=(programs, sender))
        child.start()
        sender.close()
        children.append((child, receiver, len(programs)))
    deadline = time.monotonic() + TIMEOUT_S
    for child, receiver, program_count in children:
        try:
            for _ in range(program_count):
                if receiver.poll(max(0, deadline - time.monotonic())):
                    results.update([receiver.recv()])
        except EOFError:
            pass
        child.kill()
        child.join()
    return results


def parse_sources(pattern: str) -> list[Any]:
    """Parse the files that match `pattern`, which starts with a package's name, without importing the package."""
    package, _, relative_pattern = pattern.partition("/")
    spec = importlib.util.find_spec(package)
    trees = []
    for directory in (spec and spec.submodule_search_locations) or ():
        for path in glob.glob(os.path.join(directory, relative_pattern), recursive=True):
            with open(path, "rb") as file:
                trees.append(ast.parse(file.read()))
    return trees


def list_strings(*trees: Any) -> list[str]:
    constants = (node.value for tree in trees for node in ast.walk(tree) if isinstance(node, ast.Constant))
    return sorted({value for value in constants if isinstance(value, str) and value.isidentifier()})


def describe_class(node: Any) -> dict[str, Any]:
    decorators = [decorator for member in node.body for decorator in getattr(member, "decorator_list", ())]
    converters = [each for each in decorators if {"before", "wrap", "plain"}.intersection(list_strings(each))]
    return {
        "bases": [ast.unparse(base) for base in node.bases],
        "fields": {
            ast.unparse(member.target): ast.unparse(member.annotation)
            for member in node.body
            if isinstance(member, ast.AnnAssign)
        },
        "converted_fields": list_strings(*converters),
        "converts_input": any("model_validator" in ast.unparse(each) for each in converters),
        "extra": "".join(re.findall(r"\bextra(?: = |=|': )'(\w+)'", ast.unparse(node))[:1]),
    }


def inspect_config_model(model: dict[str, Any]) -> dict[str, Any]:
    """Describe a ConfigModelSpec from its source, because importing the engine needs a GPU's driver."""
    try:
        (tree,) = parse_sources(model["source_file"])
        readers = [tree, *(reader for pattern in model["reader_files"] for reader in parse_sources(pattern))]
        nodes = [node for reader in readers for node in ast.walk(reader)]
        consumers = [node for node in nodes if isinstance(node, ast.keyword) and "alias" in (node.arg or "")]
        calls = [node for node in nodes if isinstance(node, ast.Call) and getattr(node.func, "attr", "") == "pop"]
        return {
            "classes": {node.name: describe_class(node) for node in tree.body if isinstance(node, ast.ClassDef)},
            "type_aliases": {
                ast.unparse(node.target): ast.unparse(node.value)
                for node in tree.body
                if isinstance(node, ast.AnnAssign) and node.value
            },
            "mentioned_keys": list_strings(*readers),
            "consumed_keys": list_strings(*consumers, *calls),
        }
    except Exception as error:
        return {"error": f"{type(error).__name__}: {error}"[:300]}


def find_versions(patterns: list[str]) -> dict[str, str]:
    """Return the version of each installed distribution whose normalized name matches one of `patterns`."""
    versions = {}
    for distribution in reversed(list(importlib.metadata.distributions())):
        name = re.sub(r"[_.]", "-", distribution.metadata["Name"] or "").lower()
        if re.fullmatch("|".join(patterns), name):
            versions[name] = distribution.version
    return versions


def main(output_file: str, specs_json: str, *selected_programs: str) -> None:
    # The script's directory must not shadow an engine's modules.
    del sys.path[0]
    os.environ.update(VLLM_TARGET_DEVICE="cpu", HF_HUB_OFFLINE="1", VLLM_NO_USAGE_STATS="1")
    patterns = [SHARED_DISTRIBUTIONS]
    programs_by_package: dict[str, list[dict[str, Any]]] = {}
    config_models = {}
    for spec in json.loads(specs_json):
        if spec["config_model"] and importlib.util.find_spec(spec["package"]):
            config_models[spec["package"]] = inspect_config_model(spec["config_model"])
        patterns += spec["recorded_distributions"]
        for program in spec["programs"]:
            if not selected_programs or program["name"] in selected_programs:
                programs_by_package.setdefault(spec["package"], []).append(program)

    programs = inspect_packages(programs_by_package)
    text = json.dumps({"versions": find_versions(patterns), "programs": programs, "config_models": config_models})
    if output_file == "-":
        print(text)
    else:
        with open(output_file, "w") as file:
            file.write(text)


if __name__ == "__main__":
    main(*sys.argv[1:])
