"""A launcher's benchmark client. It reports 100 requests, of which $FAILED fail, and its measured window."""

import json
import os
import time
import urllib.request
from pathlib import Path

logs, failed = Path(os.environ["SLURMSERVE_LOGS"]), int(os.environ["FAILED"])
started_at = time.time()
urllib.request.urlopen(os.path.expandvars(os.environ["PROBE_URL"])).read()
# The window has to last long enough to contain power samples.
time.sleep(0.5)
ended_at = time.time()
times = {
    "benchmark_start_time_unix": started_at,
    "benchmark_end_time_unix": ended_at,
    "duration": ended_at - started_at,
}
result = {"max_concurrency": 2, "num_prompts": 100, "completed": 100 - failed, "total_output_tokens": 1600} | times
(logs / "point.json").write_text(json.dumps(result))
window = {
    "schema_version": 1,
    "benchmark_type": "custom",
    "result_path": "point.json",
    "concurrency": 2,
    "clock_source": "head_node_unix_clock",
    "status": "completed",
    "reason": None,
}
Path(os.environ["SRT_MEASUREMENT_WINDOW_DIR"], "point.json").write_text(json.dumps(window | times))
