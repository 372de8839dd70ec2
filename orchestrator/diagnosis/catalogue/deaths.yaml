# Real failures with generic messages. A specific error just above one of them is preferred.

- id: bus-error
  kind: crash
  match: [Bus error, Caught signal 7, (SIGBUS), "(exitcode: -7)"]
  cause: A process died of a bus error, which usually means that /dev/shm is full or a mapped file was cut.
  advice: Check the size of /dev/shm in the container, and that nothing rewrites the weights or the image.
- id: illegal-instruction
  kind: crash
  match: ["Fatal Python error: Illegal instruction", "Illegal instruction*(core dumped)", Caught signal 4]
  cause: A library in the image was built for a newer CPU than this node has.
  advice: Use an image built for this CPU.
  shared: image
- id: segfault
  kind: crash
  match: [Segmentation fault, Segfault encountered, Caught signal 11, SIGSEGV, Signal (11) received, "on signal 11", "(exitcode: -11)"]
  # Ray's list of guesses.
  unless: crashed unexpectedly due to
  family: unknown
  cause: A process crashed in native code (segmentation fault).
  advice: The top frames of the stack below it name the library. Try another version of it, or of the image.
- id: heap-corruption
  kind: crash
  match: [double free or corruption, "free(): invalid", "realloc(): invalid", "munmap_chunk(): ", "malloc(): ", corrupted size vs, stack smashing detected]
  family: unknown
  cause: Native code corrupted its memory, and the process aborted.
  advice: The stack below it names the library. Try another version of it, or of the image.

- id: killed
  kind: killed
  match:
    - ^Killed
    - "task*: Killed"
    - "line *: * Killed"
    - exit code* -9
    - terminated with -9
    - exitcode*-9
    - exit*code 137
    - signal 9 (SIGKILL)
    - signal 9 (Killed)
  family: unknown
  cause: Cause not found. A process was killed (SIGKILL) and logged no error of its own.
  advice: The kernel's OOM killer is the usual sender; see `dmesg` on the node, and `sacct -j ID`.
- id: died-silently
  kind: killed
  match:
    - died unexpectedly
    - engine core exited unexpectedly
    - scheduler is dead
    - crashed with exit code
    - "Fatal Python error: Aborted"
    - "Aborted*(core dumped)"
    - "task*: Aborted"
    - SIGABRT
    - "Signal: Aborted"
    - "(exitcode: -6)"
    - A worker died or was killed
    - The actor is dead because
  family: unknown
  cause: Cause not found. A process died and logged no error of its own.
  advice: See `dmesg` on the node for the OOM killer or an Xid, and `sacct -j ID`.

- id: reported-above
  kind: vague
  match: [error*reported*above, error*reported*previous, due to a previous error]
  unless: might be
  family: unknown
  cause: The error refers to an earlier one, which the log does not show.
  advice: Read the lines above it, and the logs of the other ranks.
- id: gpu-unavailable
  kind: vague
  match: busy or unavailable
  family: hardware
  retry: other-nodes
  cause: The GPU was busy or unavailable. Another process holds it, or the step was being killed.
  advice: Look for an `oom_kill` event at the same moment, and for a process of an earlier job in `nvidia-smi`.
- id: nccl-cuda-error
  kind: vague
  match: [unhandled cuda error, ncclUnhandledCudaError]
  family: hardware
  retry: other-nodes
  cause: NCCL hit a CUDA error. Often a process of an earlier job still holds the GPU's memory.
  advice: Check `nvidia-smi` on the node. Set NCCL_DEBUG=WARN to see which call failed.
- id: nccl-system-error
  kind: vague
  match: [unhandled system error, ncclSystemError, ncclInternalError, "NCCL error*internal error"]
  family: hardware
  retry: other-nodes
  cause: NCCL could not use the network or shared memory.
  advice: Set NCCL_DEBUG=WARN to see which call failed. Check NCCL_SOCKET_IFNAME, NCCL_IB_HCA and /dev/shm.
- id: nccl-usage
  kind: vague
  match: ["NCCL error*invalid usage", ncclInvalidUsage]
  cause: NCCL was used wrongly, most often by two ranks on one GPU.
  advice: Check that the parallel sizes fit the worker's GPUs. Set NCCL_DEBUG=WARN for the detail.
  shared: recipe
- id: nixl-backend
  kind: vague
  match: NIXL_ERR_BACKEND
  cause: NIXL's transport failed to start or to register memory.
  advice: Read the UCX lines above it. With two copies of UCX in one process, set NCCL_NET_PLUGIN=none.
  shared: image
- id: transfer-engine
  kind: vague
  match: [Mooncake Transfer Engine initialization failed, Mooncake memory registration failed]
  cause: Mooncake could not set up its RDMA transport.
  advice: Check `disaggregation-ib-device` against `ibv_devices` in the container.
- id: kv-transfer
  kind: vague
  match:
    - KVTransferError
    - transfer failed for request
    - bootstrap failed for request
    - handshake failed for request
    - Failed to send kv chunk
    - "^Session * failed"
    - Mooncake transfer failed
    - NIXL transfer failure
    - Sync batch data transfer timeout
    - KV cache transfer timeout
  family: hardware
  retry: other-nodes
  cause: KV transfers between prefill and decode failed or timed out.
  advice: Compare the RDMA adapters of the nodes (`ibstat`). If all nodes fail alike, check the transfer settings.
- id: engine-watchdog
  kind: vague
  match: [Watchdog timeout, "RPC call to * timed out", Hang detected]
  family: transient
  retry: same-nodes
  cause: An engine step took so long that the engine's watchdog gave up.
  advice: >-
    Look for a rank that stopped logging first. If it recurs with pipeline-parallel prefill and NIXL, use
    tensor parallelism there.
- id: build-failed
  kind: vague
  match:
    - Ninja build failed
    - "ninja: build stopped"
    - "^FAILED: *.o"
    - returned * exit status
    - Internal Triton PTX codegen error
    - "^make*] Error "
    - detected in the compilation of
    - subprocess-exited-with-error
    - did not run successfully
    - Failed building wheel
    - Could not build wheels
    - ^Failed to build
    - ^× Failed to build
    - metadata-generation-failed
    - while generating package metadata
    - "ninja exited with status"
    - "^FAILED: *.so"
    - "^FAILED: [code="
    - Ptx assembly aborted due to errors
    - "`ptxas` failed with error code"
    - C++ compile error
    - Error building extension
    - Error compiling objects for extension
    - compilation failed
    - compilation terminated
    - PassManager::run failed
    - "Pipeline failed while executing"
    - "error: command * failed with exit"
    - "error: could not compile"
    - failed to run custom build command
    - "linking with * failed"
    - maturin failed
    - Configuring incomplete, errors occurred
    - The build backend returned an error
    - "Call to `*` failed (exit"
    - "error: failed-wheel-build"
  local: true
  cause: A compiler or another program that the engine ran has failed.
  advice: Its own output stands near this line.
  shared: image
- id: mpi-init
  kind: vague
  match:
    - An error occurred in MPI_Init
    - MPI_ERRORS_ARE_FATAL
    - failed for some reason
    - OMPI was not built with SLURM
    - unable to reliably start one or more daemons
    - daemon has unexpectedly failed
  cause: MPI could not start, usually because the image's MPI and Slurm's PMI do not fit each other.
  advice: Check `srun --mpi=list`, and that the step uses `--mpi=pmix` with enroot's PMI hook.
  shared: image
- id: unreachable
  kind: vague
  match: [Connection refused, ConnectionRefusedError, Connect call failed, client socket has timed out, "clients joined"]
  family: transient
  retry: same-nodes
  cause: A service or another rank could not be reached.
  advice: Check that it started, and that the address is on a network that both nodes share.
- id: slow-consumer
  kind: vague
  match: "cid:* - Slow Consumer Detected"
  any_level: true
  family: transient
  retry: same-nodes
  cause: NATS dropped a client that read its messages too slowly.
  advice: Look for a worker or frontend that was starved of CPU, or raise NATS's `write_deadline`.
- id: request-refused
  kind: vague
  match:
    - "Initial test run failed*Error: Not Found"
    - "Initial test run failed*Error: Bad Request"
    - "Initial test run failed*Error: Forbidden"
    - "Initial test run failed*Error: Unauthorized"
    - "Initial test run failed*Error: Unprocessable"
  cause: The server refused the client's first request.
  advice: Check the model's name, the endpoint and the lengths against the server's, and that no proxy is set.
- id: worker-raised
  kind: vague
  match: Worker failed with error
  family: unknown
  cause: One of the engine's worker processes raised the exception that this line repeats.
  advice: Its traceback is in the log of the node on which that rank ran.
- id: container-failed
  kind: vague
  match: [failed to import docker image, failed to create container filesystem]
  cause: Pyxis could not fetch or unpack the image.
  advice: Check the reference or the squash file with `slurmserve images verify`.
  shared: image
