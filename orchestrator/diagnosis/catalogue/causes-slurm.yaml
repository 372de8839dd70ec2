# Slurm, the node and the container.

- id: node-failure
  match: [DUE TO NODE FAILURE, Node failure on]
  family: slurm
  retry: other-nodes
  late: true
  cause: A node of the job failed.
  advice: Run the unfinished points on other nodes. `scontrol show node` gives Slurm's reason.
- id: preempted
  match: [DUE TO PREEMPTION, DUE TO JOB REQUEUE]
  family: slurm
  retry: other-nodes
  late: true
  cause: Slurm took the nodes away for another job.
  advice: Run the unfinished points again, in a partition or QOS that is not pre-empted if it recurs.
- id: time-limit
  match: DUE TO TIME LIMIT
  family: slurm
  late: true
  cause: The job reached its time limit.
  advice: Raise `slurm.time_limit`, or run only the unfinished points. `policy.point_deadline_s` bounds a slow one.
- id: host-oom
  match:
    - oom*kill event
    - "task*: Out Of Memory"
    - "Out of memory: Killed process"
    - Exceeded job memory limit
    - due to the node running low on memory
  late: true
  shared: recipe
  cause: The step ran out of host memory (not GPU memory) and was killed.
  advice: >-
    Seconds after launch, the step got the cluster's small default, so ask for memory (`mem: 0`). Later, shrink
    host pools such as `hicache-ratio`, which every rank allocates.
- id: directive-refused
  match:
    - Invalid generic resource (gres) specification
    - Invalid --segment specification
    - Invalid qos specification
    - Invalid account or account/partition
    - invalid partition
    - Requested node configuration is not available
    - More processors requested than permitted
    - Unable to layout tasks
    - Invalid MPI type
    - CPU binding outside of job step allocation
    - Unable to satisfy cpu bind request
    - "srun: unrecognized option"
    - "sbatch: unrecognized option"
  shared: recipe
  cause: This cluster's Slurm refuses one of the job's directives.
  advice: Correct it in the cluster profile. `slurmserve check` tries the directives before a submit.
- id: controller-busy
  match: [Socket timed out on send/recv operation, Unable to contact slurm controller]
  unless: [slurm_receive_msgs, launch]
  family: transient
  retry: same-nodes
  cause: Slurm's controller was too busy to answer.
  advice: The job may exist all the same. Look for it in `squeue` before submitting again.
- id: launch-failed
  match: [Task launch for*failed on node, "Application launch failed", Prolog*failure, Job credential expired]
  unless: Unable to layout tasks
  family: slurm
  retry: other-nodes
  cause: Slurm could not start the step on one of the nodes.
  advice: Tell the site's administrators which node the line names.
- id: unkillable
  match: [Kill task failed, NOT ENDING WITH SIGNALS]
  family: hardware
  retry: other-nodes
  blames_node: true
  cause: A process could not be killed, so Slurm drains the node.
  advice: It is usually stuck in the GPU driver or the filesystem. The node needs an administrator.

- id: user-namespaces
  match: failed to create user namespace
  family: hardware
  retry: other-nodes
  blames_node: true
  cause: This node does not allow user namespaces, which enroot needs.
  advice: Ask the site to enable them there (`kernel.apparmor_restrict_unprivileged_userns=0`).
- id: shared-memory-full
  match:
    - Error while creating shared memory segment
    - failed to extend /dev/shm
    - unable to write to file </torch_
    - /dev/shm*No space left
    - No space left*/dev/shm
    - Insufficient space in /dev/shm
  cause: The container's /dev/shm is too small.
  advice: Mount the host's /dev/shm into the container, or raise its size.
- id: quota
  match: Disk quota exceeded
  cause: A disk quota is used up.
  advice: Free space, or move the caches (HF_HOME, ENROOT_CACHE_PATH, ~/.cache) to a larger filesystem.
- id: disk-full
  match: [No space left on device, Not enough free disk space]
  family: hardware
  retry: other-nodes
  # The line does not say whose disk it is. `node-disk` blames a node whose own disk is full.
  local: true
  cause: A disk is full.
  advice: Clear the node's container and cache directories. If the path is on shared storage, other nodes will not help.
- id: foreign-files
  match: EACCES
  cause: A file belongs to another account, often left as root's by a container of a cancelled job.
  advice: Remove what that job left, or use a new directory.
- id: open-files
  match: Too many open files
  shared: recipe
  cause: The process ran out of file descriptors.
  advice: Raise `ulimit -n` well above twice the concurrency.
- id: port-taken
  match: [Address already in use, could not bind to address, EADDRINUSE, "port*already in use", "is used by a process already"]
  family: transient
  retry: same-nodes
  local: true
  cause: Another process holds a port that this step needs.
  advice: Find it with `ss -ltnp` on the node. A retry picks new ports, apart from those that the recipe names.

- id: import-race
  match: "File already exists: "
  family: transient
  retry: same-nodes
  local: true
  cause: Two jobs imported an image to the same file at once.
  advice: Import it once beforehand, with `slurmserve images import`.
- id: rootfs-lock
  match: Could not acquire rootfs lock
  family: transient
  retry: same-nodes
  local: true
  cause: Several steps started in one container at once, and enroot gave up waiting for its lock after 30 s.
  advice: Run the job again. If it recurs, ask the site why enroot's hooks are slow on that node.
- id: stale-handle
  match: Stale file handle
  family: transient
  retry: same-nodes
  local: true
  cause: Another node replaced or removed a file on the shared filesystem while it was in use.
  advice: Jobs raced to fill a shared cache. Download the model, or import the image, once beforehand.
- id: bad-squash
  match: [Invalid image format, "Can't find a*SQUASHFS superblock"]
  retry: same-nodes
  shared: image
  cause: The image is half written, or was imported for another CPU architecture.
  advice: Remove the squash file, and import it again for the compute nodes' architecture.
- id: wrong-architecture
  match: Exec format error
  shared: image
  cause: The image or the program was built for another CPU architecture.
  advice: Import the image for the compute nodes' architecture (aarch64 on GB200 and GB300).
- id: image-reference
  match:
    - Could not process JSON input
    - "returned error code: 40"
    - Invalid image reference
    - manifest unknown
  shared: image
  cause: The registry does not know the image, or wants a login.
  advice: Check the reference (`registry#path:tag`, with no `docker.io/`) and enroot's `.credentials` file.
- id: mount-missing
  match: [source path does not exist, "enroot-mount: failed to mount", could not add mount entry]
  shared: recipe
  cause: A path that is to be mounted into the container does not exist on the node.
  advice: Correct the mount, or make the path visible on the compute nodes.
- id: dynamo-missing
  match: [No module named 'dynamo, externally-managed-environment, requires superuser privilege]
  shared: image
  cause: The image has no Dynamo, or installing it at launch failed.
  advice: Use an image with Dynamo, or name a version under `dynamo:` so that it is added once, beforehand.
- id: path-unavailable
  match: but that path is unavailable
  shared: model
  cause: A model or image path does not exist where it was looked for.
  advice: Check the alias in the cluster profile. Node-local weights cannot be seen from the login node.
- id: variable-missing
  match: [CONFIG_FILE is not set, "_* is required when *=", unbound variable, required environment variable]
  shared: recipe
  cause: A script needs an environment variable that is not set.
  advice: Set it, and list it under `policy.required_env` so that a submit without it is refused.
