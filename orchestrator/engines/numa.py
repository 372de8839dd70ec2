"""Binds the ranks of an MPI step to NUMA nodes."""

lazy from orchestrator.engines.context import WorkerContext
lazy from orchestrator.gpu.nvidia import has_two_cpu_numa_nodes

NUMA_SCRIPT_NAME = "numa_bind.sh"
# All ranks of a step have one command line, so each looks up its GPU as it starts. Steps that share a node all
# count SLURM_LOCALID from 0, which therefore indexes the step's mask.
NUMA_SCRIPT = r"""# Usage: numa_bind.sh [--bind-memory | --prefer-memory] COMMAND...
set -euo pipefail
fail() { echo "numa_bind.sh: error: $1" >&2; exit 2; }
case $1 in
    --bind-memory) memory_option=--membind; shift ;;
    --prefer-memory) memory_option=--preferred; shift ;;
    *) memory_option= ;;
esac
gpu=$SLURM_LOCALID
if [[ ${CUDA_VISIBLE_DEVICES:-} ]]; then
    IFS=, read -ra visible_gpus <<< "$CUDA_VISIBLE_DEVICES"
    gpu=${visible_gpus[SLURM_LOCALID]:-}
    [[ $gpu ]] || fail "CUDA_VISIBLE_DEVICES=$CUDA_VISIBLE_DEVICES has no GPU for local rank $SLURM_LOCALID"
fi
bus_id=$(nvidia-smi --query-gpu=pci.bus_id --format=csv,noheader --id="$gpu")
# nvidia-smi prints the PCI domain with eight digits, and sysfs with at least four.
device=$(printf '%04x:%s' "0x${bus_id%%:*}" "${bus_id#*:}")
numa_node=$(cat "/sys/bus/pci/devices/${device,,}/numa_node" 2>/dev/null) || numa_node=-1
if ((numa_node < 0)); then
    [[ -z $memory_option ]] || fail "GPU $gpu ($device) has no NUMA node, so numa_memory_bind cannot be applied"
    echo "numa_bind.sh: GPU $gpu ($device) has no NUMA node, so its rank is not bound" >&2
    exec "$@"
fi
echo "numa_bind.sh: local rank $SLURM_LOCALID has GPU $gpu, on NUMA node $numa_node" >&2
exec numactl "--cpunodebind=$numa_node" ${memory_option:+"$memory_option=$numa_node"} "$@"
"""
_MEMORY_OPTIONS = {"local": "--bind-memory", "preferred": "--prefer-memory"}


def build_numa_prefix(context: WorkerContext) -> list[str]:
    """Return the arguments before the engine's command. With `numa_cpu_bind`, they run NUMA_SCRIPT."""
    policy, binds_cpus = context.settings.numa_memory_bind, context.settings.numa_cpu_bind
    prefix = ["bash", f"{context.execution.log_directory}/{NUMA_SCRIPT_NAME}"] if binds_cpus else []
    if isinstance(policy, str):
        if not binds_cpus:
            message = f"`numa_memory_bind: {policy}` needs each rank on its GPU's NUMA node"
            raise context.make_setting_error("numa_memory_bind", message, "Add `numa_cpu_bind: true`.")
        return [*prefix, _MEMORY_OPTIONS[policy]]
    if policy is None:
        policy = context.placement.role != "agg" and has_two_cpu_numa_nodes(context.deployment.gpu_type)
    # On Grace the GPUs' memory appears as NUMA nodes too, and host allocations must not use it.
    return [*prefix, "numactl", "-m", "0,1"] if policy else prefix
