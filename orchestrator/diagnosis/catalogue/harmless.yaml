# Lines that look like errors, but are never a cause and never fatal.

- id: optional-import
  kind: harmless
  match:
    - Ignore import error when loading
    - Failed to import from vllm._C
    - Could not find TensorRT
    - Cannot use FA version
    - Failed to import Triton kernels
    - Unable to register cu*factory
    - computation placer already registered
    - Failed to import*plugin due to
    - Models won't be available
    - Skipping import of cpp extensions
    - "'MessageFactory' object has no attribute 'GetPrototype'"
    - pip's dependency resolver does not currently
    - requires*but you have*which is incompatible
- id: slow-peer
  kind: harmless
  match: No available shared memory broadcast block found in
- id: optional-transport
  kind: harmless
  match:
    - Unable to free EP object
    - "/Plugin: "
    - Logging before InitGoogleLogging()
    - All log messages before absl::InitializeLog
    - "SymmMemCommunicator: "
    - Custom allreduce is disabled
    - unused environment variable
    - PMIX ERROR*gds_ds12_lock_pthread
    - socket cannot be initialized*Address family not supported
    - The hostname of the client socket cannot be retrieved
- id: rccl-tuning
  kind: harmless
  match: ["from * which can lead to", NUMA auto balancing enabled, Merging NICs across NUMA nodes]
- id: absent-adapter
  kind: harmless
  match: "libibverbs: Warning: couldn't load driver"
  unless: [mlx5, libefa]
- id: stray-probe
  kind: harmless
  match: [Invalid HTTP request received, health check is pending, "^df: *triton/autotune"]
- id: slurm-chatter
  kind: harmless
  match:
    - "srun: Step created for"
    - step creation * disabled, retrying
    - couldn't chdir to*going to /tmp instead
    - cannot set terminal process group
    - no job control in this shell
    - cannot change locale
    - "enroot: line *: HOME: unbound variable"
    - cannot find name for group ID
    - no version information available
# Enroot's hook updates the image's user accounts, and continues if that fails.
- id: enroot-accounts
  kind: harmless
  match: ["| pwck -R", "| grpck -R", "10-shadow.sh*Broken pipe"]
- id: nginx-default-log
  kind: harmless
  match: ^could not open error log file
- id: serving-hiccup
  kind: harmless
  match:
    - "Decode out of memory happened. #retracted_reqs"
    - KV cache pool is full. Retract requests
    - Triton kernel JIT compilation during inference
    - Performance might be sub-optimal
    - not found tuned config in
    - "Failed when profiling runner"
# These continue after a worker has crashed, so they do not show that it survived an error.
- id: polling
  kind: harmless
  match:
    - GET /
    - "prompt throughput: 0.0*generation throughput: 0.0"
    - Parent process exited
    - Shutting down
  unless: [error, fail, exception, fatal, signal, died, SIGTERM, ^Shutting down FastAPI, ^Shutting down$]
- id: argument-dump
  kind: harmless
  match:
    - server_args=ServerArgs(
    - "non-default args: "
    - ^Namespace(
    - "^args: Namespace("
    - V1 LLM engine
    - Dumping scheduler
    - "^Receive: obj="
    - "^Finish: obj="
    - "^Received request *: prompt"
    - "^Command: "
    - "^srun command: "
    - "^Node: "
    - "^Log file: "
    - watchdog_timeout=
  unless: Watchdog timeout
- id: stock-advice
  kind: harmless
  match:
    - ^CUDA kernel errors might be asynchronously reported
    - ^For debugging consider passing CUDA_LAUNCH_BLOCKING
    - ^Compile with `TORCH_USE_CUDA_DSA`
    - ^Search for `cudaError
    - ^Exception raised from
    - "^frame #"
    - "logging.cc:*@ *0x"
    - End of error message
    - "^note: run with `RUST_BACKTRACE"
    - "^Extension modules: "
    - "^usage: "
    - ^You can suppress this exception
    - ^For * information
    - "^note: This error originates from a subprocess"
- id: exit-chatter
  kind: harmless
  match:
    - destroy_process_group() was not called before program exit
    - process group has NOT been destroyed
    - "resource_tracker: "
    - "nanobind: leaked"
    - pyspy*failed
    - Producer process has been terminated before all shared CUDA tensors released
