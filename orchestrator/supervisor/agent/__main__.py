"""The agent's main loop: JSON-line requests on stdin, replies on stdout, and a heartbeat every second."""

import json
import os
import signal
import sys
import threading
import time
from typing import Any

from orchestrator.supervisor.agent.node_agent import NodeAgent
from orchestrator.supervisor.agent.stop_recorder import SAMPLE_INTERVAL_S

_HEARTBEAT_INTERVAL_S = 1.0


def _fork_cleanup_process(agent: NodeAgent) -> int:
    """Fork a process that cleans up if the agent is killed, as it is when the job is cancelled.

    Returns a file descriptor. Writing to it makes that process exit without cleaning up.
    """
    reader, writer = os.pipe()
    if child := os.fork():
        os.close(reader)
        os.waitpid(child, 0)
        return writer
    if not os.fork():
        os.setsid()
        os.close(writer)
        null_descriptor = os.open(os.devnull, os.O_RDWR)
        for stream in range(3):
            os.dup2(null_descriptor, stream)
        if not os.read(reader, 1):
            agent.clean_up()
    os._exit(0)


def main() -> None:
    # The supervisor decides when the steps stop. This process exits when its stdin is closed.
    signal.signal(signal.SIGTERM, lambda *_: None)
    agent = NodeAgent(sys.argv[1], sys.argv[2], sys.argv[3:])
    signal.signal(signal.SIGCONT, lambda *_: agent.stops.record_continue_signal())
    cleanup_descriptor = _fork_cleanup_process(agent)
    write_lock = threading.Lock()

    def send_message(message: dict[str, Any]) -> None:
        with write_lock:
            sys.stdout.write(json.dumps(message) + "\n")
            sys.stdout.flush()

    def handle_request(request: dict[str, Any]) -> None:
        try:
            send_message({"id": request["id"], "result": getattr(agent, request["method"])(**request["arguments"])})
        except Exception as error:
            send_message({"id": request["id"], "error": f"{type(error).__name__}: {error}"})

    def send_heartbeats() -> None:
        while True:
            time.sleep(_HEARTBEAT_INTERVAL_S)
            send_message({})

    # Separate from the heartbeat thread: reading /proc blocks while a process pins or frees much memory.
    def send_activity() -> None:
        while True:
            time.sleep(_HEARTBEAT_INTERVAL_S)
            send_message({"activity": agent.measure_activity()})

    def watch_stops() -> None:
        while True:
            time.sleep(SAMPLE_INTERVAL_S)
            agent.sample_stops()

    for loop in (send_heartbeats, send_activity, watch_stops):
        threading.Thread(target=loop, daemon=True).start()
    for line in sys.stdin:
        threading.Thread(target=handle_request, args=(json.loads(line),), daemon=True).start()
    agent.clean_up()
    os.write(cleanup_descriptor, b"x")
    os._exit(0)


main()
