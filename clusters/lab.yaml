# The private Slurm of `slurmserve lab up`, which adds its own paths to these keys.
cluster: lab
default_partition: lab
default_time_limit: "00:30:00"
gpus_per_node: 8
default_gpu_type: fake
fake_gpus: true
use_segment_sbatch_directive: false

runtime: none
dynamo_version: "1.6.1"
containers:
  lab: none
