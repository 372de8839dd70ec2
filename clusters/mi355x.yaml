# An MI355X site: x86 nodes of eight AMD GPUs.
# Copy it to ~/.config/slurmserve/clusters/ and add the account, the partition and the shared directories, or let
# `slurmserve cluster init` read them from Slurm.
cluster: mi355x
architecture: x86_64
gpus_per_node: 8
default_gpu_type: mi355x
gpu_memory_gib: 288
default_time_limit: "04:00:00"

visible_devices_env: ROCR_VISIBLE_DEVICES
# No hook of the container runtime adds ROCm's device files.
default_mounts:
  /dev/kfd: /dev/kfd
  /dev/dri: /dev/dri

# Infinity Fabric ends at the node, so there are no segments to ask for.
use_segment_sbatch_directive: false
use_exclusive_sbatch_directive: true
# Some sites give a job 4 GB unless it asks for the whole node's memory.
default_sbatch_directives: {mem: "0"}
