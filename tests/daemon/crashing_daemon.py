"""`python crashing_daemon.py SUBMISSION_FILE...`: submits the Nth file to a daemon that is killed after N side effects.

Each daemon's home is next to its file. The exit statuses are printed, one per line.
"""

import asyncio
import itertools
import os
import signal
import sys
from pathlib import Path

from orchestrator.daemon.service import Daemon
from orchestrator.host.local import LocalHost
from orchestrator.model.codec import decode_json
from orchestrator.model.job import Submission


def kill_after_side_effects(effects):
    count = itertools.count(1)

    def count_calls(method):
        async def wrapper(self, first, *rest, **options):
            result = await method(self, first, *rest, **options)
            if (method.__name__ != "run_command" or "--parsable" in first) and next(count) == effects:
                os.kill(os.getpid(), signal.SIGKILL)
            return result

        return wrapper

    for name in ("write_file", "append_file", "run_command"):
        setattr(LocalHost, name, count_calls(getattr(LocalHost, name)))


async def run_job(file):
    async with Daemon(file.parent / "home") as daemon:
        (view,) = (await daemon.submit_jobs(decode_json(file.read_bytes(), Submission))).jobs
        while view.state != "succeeded":
            view = await daemon.get_job(view.job, after=view.revision, wait_s=1)


if __name__ == "__main__":
    for number, name in enumerate(sys.argv[1:], 1):
        if (child := os.fork()) == 0:
            os.dup2(2, 1)
            kill_after_side_effects(number)
            asyncio.run(run_job(Path(name)))
            os._exit(0)
        print(os.waitstatus_to_exitcode(os.waitpid(child, 0)[1]), flush=True)
