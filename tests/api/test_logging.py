import json
import subprocess
import sys


def test_the_log_is_json_and_is_rotated(tmp_path):
    script = """
import logging, pathlib, sys, structlog
from orchestrator.api.logging import configure_logging
configure_logging(pathlib.Path(sys.argv[1]), echo=False, file_bytes=1000)
for number in range(200):
    structlog.get_logger("orchestrator.daemon").info("moved", job="k3f9", number=number)
logging.getLogger("httpx").info("POST https://hooks.example/secret")
logging.getLogger("uvicorn.error").warning("from a library")
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "daemon.log"], check=True)

    files = sorted(tmp_path.iterdir(), reverse=True)
    lines = [json.loads(line) for file in files for line in file.read_text().splitlines()]
    assert len(files) == 6
    assert [lines[-2][key] for key in ("job", "number", "level")] == ["k3f9", 199, "info"]
    assert lines[-1]["event"] == "from a library"
