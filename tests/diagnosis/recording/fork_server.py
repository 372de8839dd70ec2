"""Imports an engine once, and forks a process for each launch. It runs in the engine's Python.

An engine's start on a CPU is nearly all imports, so a launch takes seconds instead of a minute. The arguments are the
modules to import. Each line of stdin is a launch in JSON, and is answered with the child's process id.
"""

import importlib
import json
import multiprocessing.context
import os
import resource
import runpy
import signal
import sys


def wait_for_launch():
    """Return a launch in the forked child. The parent exits at the end of stdin."""
    replies = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)
    for name in sys.argv[1:]:
        importlib.import_module(name)
    # The engines' own subprocesses would import everything again.
    multiprocessing.context._concrete_contexts["spawn"] = multiprocessing.get_context("fork")
    signal.signal(signal.SIGCHLD, signal.SIG_IGN)
    for line in sys.stdin:
        if not (pid := os.fork()):
            replies.close()
            return json.loads(line)
        print(pid, file=replies)
    sys.exit()


if __name__ == "__main__":
    launch = wait_for_launch()
    os.setsid()
    signal.signal(signal.SIGCHLD, signal.SIG_DFL)
    signal.signal(signal.SIGINT, signal.default_int_handler)
    os.dup2(os.open(os.devnull, os.O_RDONLY), 0)
    os.dup2(os.open(launch["log"], os.O_WRONLY | os.O_CREAT | os.O_APPEND), 1)
    os.dup2(1, 2)
    os.environ.update(launch["variables"])
    for name, limit in launch["limits"].items():
        resource.setrlimit(getattr(resource, name), (limit, limit))
    sys.argv = launch["argv"]
    runpy.run_module(sys.argv[0], run_name="__main__", alter_sys=True)
