# Effects of another failure. They are reported only if no better candidate is found.

- id: stopped
  kind: teardown
  advice: Someone or something stopped the job. Slurm's record of it (`sacct -j ID`) says who.
  match:
    - " ON * CANCELLED AT "
    - "srun: forcing job termination"
    - "srun: Job step aborted"
    - ^Stopping all steps
    - ^Received shutdown signal
    - Received signal*initiating cleanup
    - ^Cleaning up * processes...
    - SIGTERM received
    - Received SIGTERM
    - crashed with exit code -15
    - terminated with -15
    - "died unexpectedly*-15)"
    - "^API server: shutdown triggered"
    - ^Shutting down FastAPI HTTP server
    - ^Shutting down$
    - Received terminate*signal
    - ^KeyboardInterrupt
    - received signal; shutting down

- id: never-healthy
  kind: symptom
  advice: Look for the first process that died or stopped making progress, at the end of each worker's log.
  match:
    - did not * healthy
    - Health check failed
    - Wait*aborted by stop event
    - not ready after
    - made no progress
    - Timed out waiting for engine
    - Server failed to start
    - Server died before becoming healthy
    - Initialization failed. warmup error
- id: engine-died
  kind: symptom
  advice: An engine's process died without saying why. Look for the kernel's OOM killer or an Xid in `dmesg`.
  match:
    - EngineDeadError
    - Engine*failed to start
    - EngineCore encountered
    - WorkerProc *failed
    - AsyncLLM output_handler failed
    - Executor failed
    - Executor worker * error
    - Executor worker died during initialization
    - hit an exception
    - Received sigquit from a child
    - SIGQUIT received
    - Initialization failed. Please see the error messages above
    - See *root cause
    - ChildFailedError
    - .py FAILED
    - "^Failures:"
    - ^Root Cause (first observed failure)
    - Signal 15 (SIGTERM) received
    - "(exitcode: 1)"
    - BrokenProcessPool
    - NoSuchProcess
    - ^EOFError
    - "^RuntimeError: cancelled"
    - CancelledError
    - ^SystemExit
    - Event loop is closed
    - channel closed
    - cannot schedule new futures after
    - Task exception was never retrieved
    - Task was destroyed but it is pending
    - Exception in ASGI application
    - ^Exception in thread
    - Received unexpected SHUTDOWN signal
    - load model runner failed
    - ExceptionGroup*sub-exception
    - terminate called after throwing
    - MPI_ABORT was invoked
    - mpirun detected that one or more processes exited
    - Per user-direction, the job has been aborted
    - "pmixp_client*Error handler invoked"
    - Application startup failed
  unless: ["EOFError: Ran out of input", "EOFError: Compressed"]
- id: peer-gone
  kind: symptom
  family: transient
  retry: same-nodes
  advice: A peer went silent or away. Read the end of the other workers' logs, the prefill's first.
  match:
    - " be dead"
    - connection with prefill instance
    - Watchdog caught collective operation timeout
    - Some NCCL operations have failed or timed out
    - To avoid data inconsistency, we are taking the entire process down
    - detected by watchdog
    - dump signal
    - NCCL communicator was aborted
    - Connection * by *peer
    - ConnectionResetError
    - Broken pipe
    - remote process exit
    - recvValue failed
    - Failed to recv, got 0 bytes
    - Failed to check the "should dump" flag
    - NIXL_ERR_REMOTE_DISCONNECT
    - Stream ended before generation completed
    - Stream disconnected
    - Failed to establish keep-alive stream
    - unknown reason from another rank
    - NVSHMEM API called before NVSHMEM initialization
  unless: [transport endpoint, ChunkedEncodingError, IncompleteRead, huggingface, download, "curl: ("]
- id: request-failed
  kind: symptom
  advice: Requests got no answer. Read the end of the workers' logs, and the NATS log for `maximum payload`.
  match:
    - deadline has elapsed
    - no responders
    - no instances found
    - No * workers available
    - No available*workers
    - Internal Server Error
    - Service *unavailable
    - Bad Gateway
    - Gateway Time
    - Initial test run failed
    - All requests failed
    - Failed to generate completions
    - ServerDisconnectedError
    - ClientPayloadError
    - ClientConnectorError
    - upstream prematurely closed
    - while connecting to upstream
    - request completed*error
    - ^http response sent
    - Stream closed unexpectedly
    - Failed to publish * for stream
    - Failed to send response
    - Failed to send complete final
    - Request is disconnected from the client side
  # A job's own processes speak plain HTTP.
  unless: ["https://", huggingface.co, hf.co, nvcr.io, docker.io, pypi., urllib.error.HTTPError, NET/OFI]
- id: no-tokens
  kind: symptom
  advice: Requests failed, which voids the result unless they are very few. Look for failed KV transfers in the workers' logs.
  match: ["Total generated tokens:* 0", "^Failed requests:", ^Processed 0 valid requests]
  any_level: true
  unless: "^Failed requests:* 0"
- id: container-not-started
  kind: symptom
  advice: Enroot's own lines, just above, say why. Try the image by hand with `srun --container-image`.
  match:
    - couldn't start container
    - task_init() failed with rc=
    - "pyxis: *failed with error code"
    - printing * log file
    - Failed to invoke spank plugin stack
    - hooks.d/*exited with return code
    - if the image has an unusual entrypoint
- id: exited
  kind: symptom
  advice: The process gave no reason. Find out who ended it, from Slurm's record (`sacct -j ID`) and `dmesg`.
  match:
    - exited with *code
    - CANCELLED AT
    - with exit*code
    - "srun: *Terminat"
    - Critical process failure detected
    - Worker failure detected
    - ^FAILURE DETAILS
    - "^--- Process: "
    - "^Exit code: "
    - ^Error during sweep
    - Sweep failed (exit code
    - process*has terminated unexpectedly
    - "^FAILED (errors="
    - "^setUpClass ("
    - "^test_* (__main__."
  unless: ["error: command * failed with exit", "exit code* 0$"]
