"""The real srt-slurm 3.2 on the lab, as the peer that timings are set against."""

import argparse
import json
import re
import shutil
from datetime import datetime
from pathlib import Path

import yaml

# srt-slurm runs every step under Pyxis, which the lab lacks. This srun gives a step its mounts and
# otherwise the node's own files, so that neither tool pays for a container.
_SRUN = """#!/bin/bash
options=()
while [[ $1 == -* ]]; do
    case $1 in
    --container-image) contained=1; shift ;;
    --container-mounts) mounts=$2; shift ;;
    --no-container-*|--container-*) ;;
    --overlap|--oversubscribe|--*=*) options+=("$1") ;;
    *) options+=("$1" "$2"); shift ;;
    esac
    shift
done
[[ $contained ]] || exec {srun} "${{options[@]}}" "$@"
exec {srun} "${{options[@]}}" unshare --mount bash -c '
    mount -t tmpfs none {root}
    for top in /*; do
        if [[ -L $top ]]; then cp -P "$top" {root}
        elif [[ -d $top ]]; then mount -n --rbind --mkdir "$top" "{root}$top"; fi
    done
    for pair in ${{0//,/ }}; do
        [[ -d ${{pair%:*}} ]] || touch "{root}${{pair#*:}}"
        mount -n --bind --mkdir "${{pair%:*}}" "{root}${{pair#*:}}"
    done
    PATH={path} exec chroot {root} "$@"' "$mounts" "$@"
"""

RECIPE_LAYER = {
    "observability": {"tachometer": {"enabled": False}},
    "services": [{"name": "otel-collector", "type": "otel-collector", "enabled": False}],
}
"""Turns off the metrics scraper and the trace collector, which need further binaries, images and GPUs."""


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--srtctl", type=Path, help="srtctl, in a checkout where `make setup` has run. Needs root")
    parser.add_argument(
        "--srtctl-path",
        default="",
        help="directories with a python3 that has Dynamo and sa-bench's needs. By default, the lab's",
    )


class SrtSlurm:
    def __init__(self, lab, arguments: argparse.Namespace) -> None:
        self.lab = lab
        self._srtctl = arguments.srtctl
        self._directory = lab.home / "peer"
        (self._directory / "root").mkdir(parents=True)
        srun = self._directory / "srun"
        lab_path = yaml.safe_load(lab.cluster_file.read_text())["path"]
        path = ":".join(filter(None, (arguments.srtctl_path, *lab_path, lab.env["PATH"])))
        srun.write_text(_SRUN.format(srun=shutil.which("srun"), root=self._directory / "root", path=path))
        srun.chmod(0o755)
        (self._directory / "image.sqsh").touch()
        cluster = {
            "default_account": "lab",
            "default_partition": "lab",
            "network_interface": "eth0",
            "use_segment_sbatch_directive": False,
            "output_dir": str(self._directory / "outputs"),
            "containers": {"lab": str(self._directory / "image.sqsh")},
        }
        (self._directory / "srtslurm.yaml").write_text(yaml.safe_dump(cluster))
        self._env = {"PATH": f"{self._directory}:{path}", "SRTSLURM_CONFIG": str(self._directory / "srtslurm.yaml")}

    def apply(self, recipe: Path) -> str:
        """The Slurm job's id."""
        # The lab starts a job before srtctl has made the directory for its log.
        self.logs(str(max((int(job.id) for job in self.lab.list_slurm_jobs()), default=0) + 1)).mkdir(parents=True)
        printed = self.lab.run_command(self._srtctl, "apply", "-f", recipe, env=self._env, cwd=self._directory).stdout
        return re.search(r"Job (\d+)", printed)[1]

    def logs(self, job_id: str) -> Path:
        return self._directory / "outputs" / job_id / "logs"

    def get_ready_time(self, job_id: str) -> float:
        """Its log has whole seconds, so this is up to a second early."""
        log = (self.logs(job_id) / f"sweep_{job_id}.log").read_text()
        return datetime.fromisoformat(re.search(r"(\S+ \S+) \[INFO\] Server is healthy", log)[1]).timestamp()

    def results(self, job_id: str) -> list[dict]:
        return [json.loads(path.read_text()) for path in self.logs(job_id).glob("*isl*osl*/results_*.json")]
