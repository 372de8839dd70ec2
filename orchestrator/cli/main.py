"""The entry point of the `slurmserve` program."""

import gc
import os
import sys

lazy from orchestrator.cli.command_group import slurmserve


def main() -> None:
    # The first use of `slurmserve` imports Click, which creates no garbage. Collecting would cost `plan` 3%.
    gc.disable()
    run_command = slurmserve.main
    gc.freeze()
    gc.enable()
    run_command(prog_name=os.path.basename(sys.argv[0]) if sys.argv[0].endswith("srtctl") else "slurmserve")
