"""Runs in an engine's own environment: parses each command line of a JSON file, and prints what was refused.

Only argparse runs. Building an engine's configuration would need its model and its GPUs.
"""

import argparse
import contextlib
import io
import json
import sys


def build_sglang_parser():
    from sglang.srt.server_args import ServerArgs

    parser = argparse.ArgumentParser()
    ServerArgs.add_cli_args(parser)
    return parser


def build_vllm_parser():
    from vllm.entrypoints.launchers.cli_args import make_arg_parser
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return make_arg_parser(FlexibleArgumentParser())


def build_dynamo_vllm_parser():
    from vllm.engine.arg_utils import AsyncEngineArgs
    from vllm.utils.argparse_utils import FlexibleArgumentParser

    return AsyncEngineArgs.add_cli_args(FlexibleArgumentParser(add_help=False), async_args_only=False)


def build_dynamo_parser(program):
    """Dynamo takes its own flags first, and hands the rest to the engine."""
    from dynamo.common.configuration.groups.runtime_args import DynamoRuntimeArgGroup

    if program == "dynamo.sglang":
        from dynamo.sglang.backend_args import DynamoSGLangArgGroup as Group
    else:
        from dynamo.vllm.backend_args import DynamoVllmArgGroup as Group
    parser = argparse.ArgumentParser(allow_abbrev=False)
    DynamoRuntimeArgGroup().add_arguments(parser)
    Group().add_arguments(parser)
    return parser


PARSER_FACTORIES = {
    "sglang.launch_server": build_sglang_parser,
    "dynamo.sglang": build_sglang_parser,
    "serve": build_vllm_parser,
    "dynamo.vllm": build_dynamo_vllm_parser,
}


def main():
    with open(sys.argv[1]) as file:
        commands = json.load(file)
    programs = {argv[0] for argv in commands}
    engine_parsers = {program: PARSER_FACTORIES[program]() for program in programs}
    dynamo_parsers = {program: build_dynamo_parser(program) for program in programs if program.startswith("dynamo.")}
    errors = []
    for program, *arguments in commands:
        with contextlib.redirect_stderr(io.StringIO()) as stderr:
            try:
                engine_parsers[program].parse_args(
                    dynamo_parsers[program].parse_known_args(arguments)[1] if program in dynamo_parsers else arguments
                )
                errors.append(None)
            except SystemExit:
                errors.append(stderr.getvalue().rpartition("error: ")[2].strip())
    print(json.dumps(errors))


if __name__ == "__main__":
    main()
