"""Stand-ins for what a GPU node has: NVIDIA's driver, and a DCGM exporter. As a script, this is the exporter."""

import argparse
import http.server
import os
import socket
import subprocess
import sys

# GPU n draws 50 + 100 n W, and has no temperature sensor. The signatures are those of nvml.h.
_NVML_SOURCE = """
#include <stdio.h>
#include <stdlib.h>
int nvmlInit_v2(void) { return 0; }
int nvmlDeviceGetCount_v2(unsigned *count) { *count = 8; return 0; }
int nvmlDeviceGetHandleByIndex_v2(unsigned index, long *device) { *device = (1L << 40) + index; return 0; }
#define INDEX (device - (1L << 40))
int nvmlDeviceGetUUID(long device, char *uuid, unsigned size) {
    snprintf(uuid, size, "GPU-%s%ld", getenv("SLURMD_NODENAME") ?: "", INDEX);
    return 0;
}
int nvmlDeviceGetPowerUsage(long device, unsigned *milliwatts) { *milliwatts = 50000 + 100000 * INDEX; return 0; }
int nvmlDeviceGetUtilizationRates(long device, unsigned *rates) { rates[0] = 90; rates[1] = 30; return 0; }
int nvmlDeviceGetTemperature(long device, int sensor, unsigned *celsius) { return 3; }
int nvmlDeviceGetClockInfo(long device, int clock, unsigned *mhz) { *mhz = clock == 1 ? 1980 : 2619; return 0; }
int nvmlDeviceGetPciInfo_v3(long device, char *info) { sprintf(info, "000%ld:0A:00.0", INDEX); return 0; }
struct field { unsigned id, scope; long long time, latency; int type, status; union { double d; unsigned u; } value; };
int nvmlDeviceGetFieldValues(long device, int count, struct field *field) {
    field->status = field->id == 185 && field->scope == 1 ? 0 : 3;
    field->type = 1;
    field->value.u = 500000 + 10000 * INDEX;
    return 0;
}
int nvmlDeviceGetCurrentClocksThrottleReasons(long device, unsigned long long *mask) {
    *mask = INDEX == THROTTLED_GPU ? THROTTLE_MASK : 0;
    return 0;
}
"""


def install_nvidia_driver(directory, env, *, throttled_gpu=0, throttle_mask=0):
    """Return the variables with which a process finds the driver in `directory`."""
    directory.mkdir(exist_ok=True)
    (directory / "nvidia-smi").write_text("#!/bin/sh\n")
    (directory / "nvidia-smi").chmod(0o755)
    macros = [f"-DTHROTTLED_GPU={throttled_gpu}", f"-DTHROTTLE_MASK={throttle_mask}"]
    argv = ["cc", "-shared", "-fPIC", *macros, "-o", directory / "libnvidia-ml.so.1", "-x", "c", "-"]
    subprocess.run(argv, input=_NVML_SOURCE, text=True, check=True)
    return {"PATH": f"{directory}:{env['PATH']}", "LD_LIBRARY_PATH": str(directory)}


def build_exporter_command(gpu_count=8):
    """Return a `dcgm_exporter.command` whose GPUs each draw 90 W."""
    return f"{sys.executable} -I {__file__} --gpu-count {gpu_count} --address :{{port}}"


def serve_dcgm_metrics():
    parser = argparse.ArgumentParser()
    parser.add_argument("--address", required=True)
    parser.add_argument("--gpu-count", type=int, default=8)
    options, _ = parser.parse_known_args()
    host = os.environ.get("SLURMD_NODENAME", socket.gethostname())
    page = "".join(
        f'DCGM_FI_DEV_{field}{{gpu="{gpu}",UUID="GPU-{host}-{gpu}",device="nvidia{gpu}"}} {value}\n'
        for field, value in (("POWER_USAGE", 90), ("GPU_UTIL", 50), ("GPU_TEMP", 40))
        for gpu in range(options.gpu_count)
    )

    class MetricsHandler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(200 if self.path == "/metrics" else 404)
            self.end_headers()
            self.wfile.write(page.encode())

    http.server.ThreadingHTTPServer(("", int(options.address.rpartition(":")[2])), MetricsHandler).serve_forever()


if __name__ == "__main__":
    serve_dcgm_metrics()
