"""Registers with vllm-router as vLLM's MoRI-IO connector does, while the stand-in engine serves."""

import json
import subprocess
import sys
import time
from pathlib import Path

import msgpack
import zmq

config = json.loads(sys.argv[sys.argv.index("--kv-transfer-config") + 1])
extra = config["kv_connector_extra_config"]
message = {
    "type": "P" if config["kv_role"] == "kv_producer" else "D",
    "http_address": f"{extra['host_ip']}:{extra['http_port']}",
    "zmq_address": f"host:{extra['host_ip']},handshake:{extra['handshake_port']},notify:{extra['notify_port']}",
    "transfer_mode": "READ" if extra.get("read_mode", True) else "WRITE",
}
engine = subprocess.Popen([Path(sys.argv[0]).parent / "engine/vllm", *sys.argv[1:]])
socket = zmq.Context().socket(zmq.DEALER)
socket.connect(f"tcp://{extra['proxy_ip']}:{extra['proxy_ping_port']}")
while engine.poll() is None:
    socket.send(msgpack.dumps(message))
    time.sleep(1)
