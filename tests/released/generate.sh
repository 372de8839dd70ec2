#!/bin/bash
# Records what a release stores and prints, as tests/released/VERSION.tar.xz. Needs root, Slurm and Apptainer.
#   tests/released/generate.sh CHECKOUT TOKENIZER_DIRECTORY
# CHECKOUT is the release's checkout, after its `deploy/test`. Private mount and UTS namespaces and an empty
# environment keep this machine's paths, host name and variables out of the archive.
set -euo pipefail
if [[ ${1-} != --in-namespace ]]; then
    exec unshare --mount --uts "$0" --in-namespace "$(realpath "$1")" "$(realpath "$2")"
fi
checkout=$2 tokenizer_directory=$3 output_directory=$(dirname "$(realpath "$0")")
hostname login-1
mount -t tmpfs tmpfs /srv
mkdir -p /srv/slurmserve /srv/site /srv/user /srv/model
mount --bind -o ro "$checkout" /srv/slurmserve
cp -L "$tokenizer_directory"/*.json /srv/model
cd /srv/site
exec env -i HOME=/srv/user LANG=C.UTF-8 SLURMSERVE_HOME=/srv/site/home PYTHONPATH=/srv/slurmserve \
    PATH=/srv/slurmserve/.venv/bin:/srv/slurmserve/.cache/apptainer/bin:/usr/sbin:/usr/bin:/sbin:/bin \
    python "$output_directory/record_release.py" "$checkout" "$output_directory"
