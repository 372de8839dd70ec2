# Installs Python, and Debian packages without starting or enabling their services. Sourced by quickstart and test.

export PATH=$PATH:/usr/sbin:/sbin

# Each entry is PACKAGE:PROGRAM. Without a program, the package itself is looked for.
LAB_PACKAGES=(
    munge:munged slurmctld:slurmctld slurmd:slurmd slurm-client:sbatch libpmix-dev:
    etcd-server:etcd nats-server:nats-server nginx:nginx iproute2:ip ca-certificates:update-ca-certificates
)
# The shared libraries that the real engines link to. curl depends on libcurl, whose package name varies.
ENGINE_PACKAGES=(libibverbs1: ibverbs-providers: libnuma1: curl:curl)
PYTHON_VERSION=$(<.python-version)

log_step() { printf '==> %s\n' "$*" >&2; }
die() { printf 'error: %s\n' "$*" >&2; exit 1; }

run_as_root() {
    if ((EUID == 0)); then "$@"
    elif command -v sudo >/dev/null; then sudo "$@"
    else die "installing packages needs root or sudo. Ask an administrator for: ${missing[*]}"
    fi
}

# Prints the path of the first candidate that is at least version $1 and can create a virtual environment.
find_python() {
    local minimum=$1 candidate
    shift
    for candidate; do
        "$candidate" -c "import sys, ensurepip; sys.version_info >= (${minimum/./,}) or sys.exit(1); print(sys.executable)" \
            2>/dev/null && return
    done
    return 1
}

# Sets `uv`. It is installed in .cache/uv with any Python, and with Debian's where none can create an environment.
install_uv() {
    local installer
    uv=$PWD/.cache/uv/bin/uv
    [[ ! -x $uv ]] || return 0
    installer=$(find_python 3.8 "${python:-python3}" /usr/bin/python3) || {
        install_missing python3: python3-venv:
        installer=/usr/bin/python3
    }
    "$installer" -m venv --clear .cache/uv
    .cache/uv/bin/pip install --quiet --disable-pip-version-check uv
}

# Sets `python` to $PYTHON, to a new enough interpreter on this machine, or to one that uv downloads.
install_python() {
    if [[ ${PYTHON:-} ]]; then
        python=$(find_python "$PYTHON_VERSION" "$PYTHON") ||
            die "PYTHON=$PYTHON is not Python $PYTHON_VERSION or newer with the venv and ensurepip modules."
        return
    fi
    python=$(find_python "$PYTHON_VERSION" "python$PYTHON_VERSION" python3 .venv/bin/python) && return
    install_uv
    log_step "Installing Python $PYTHON_VERSION with uv"
    "$uv" python install --quiet --no-bin "$PYTHON_VERSION" ||
        die "Python $PYTHON_VERSION is needed, and uv could not download it from GitHub. Install it in another way:
  micromamba create --yes --prefix ~/python$PYTHON_VERSION --channel conda-forge python=$PYTHON_VERSION
  PYTHON=~/python$PYTHON_VERSION/bin/python $0"
    python=$("$uv" python find --system --managed-python "$PYTHON_VERSION")
}

# Creates .venv. One of an older Python is upgraded in place, so that running jobs keep their libraries.
create_venv() {
    ! find_python "$PYTHON_VERSION" .venv/bin/python >/dev/null || return 0
    if [[ -d .venv ]]; then
        log_step "Moving .venv to Python $PYTHON_VERSION. Once no job uses it, you can delete" .venv/lib/python3.*
        rm -f .venv/bin/python*
    fi
    "$python" -m venv .venv
}

# Installs what is missing of the entries given.
install_missing() {
    local entry missing=()
    for entry; do
        if [[ ${entry#*:} ]]; then command -v "${entry#*:}" >/dev/null
        else ! command -v dpkg-query >/dev/null || [[ $(dpkg-query -Wf '${Status}' "${entry%:}" 2>&1) == *' installed' ]]
        fi || missing+=("${entry%%:*}")
    done
    if ((${#missing[@]})); then
        command -v apt-get >/dev/null || die "this is not Debian or Ubuntu. Install these and try again: ${missing[*]}"
        log_step "Installing ${missing[*]}"
        run_as_root bash -euo pipefail -c "$(declare -f die install_without_services); install_without_services \"\$@\"" - "${missing[@]}"
    fi
}

# Runs as root. Debian starts and enables a server when it is installed; the lab runs private ones instead.
install_without_services() {
    export DEBIAN_FRONTEND=noninteractive NEEDRESTART_SUSPEND=1 PATH=$PATH:/usr/sbin:/sbin
    policy=/usr/sbin/policy-rc.d
    list_services() { ls -d /etc/init.d/* /usr/lib/systemd/system/*.{service,socket} 2>/dev/null | sort || true; }
    restore_services() {
        rm -f $policy
        [[ ! -e $policy.before-slurmserve ]] || mv $policy.before-slurmserve $policy
        for service in $(comm -13 <(echo "$before") <(list_services)); do
            if [[ $service == /etc/init.d/* ]]; then update-rc.d "${service##*/}" disable
            elif command -v systemctl; then systemctl disable "${service##*/}"
            else DPKG_MAINTSCRIPT_PACKAGE=slurmserve deb-systemd-helper disable "${service##*/}"
            fi >/dev/null 2>&1 || true
        done
    }
    apt-get -qq update || echo "warning: not every package list could be updated" >&2
    before=$(list_services)
    [[ ! -e $policy ]] || mv -n $policy $policy.before-slurmserve
    trap restore_services EXIT
    printf '#!/bin/sh\nexit 101\n' >$policy
    chmod 755 $policy
    apt-get -qq -y -o DPkg::Lock::Timeout=300 install --no-install-recommends "$@" >/dev/null ||
        die "apt-get could not install them. Debian 12 and Ubuntu 24.04, or newer, have them all."
}
