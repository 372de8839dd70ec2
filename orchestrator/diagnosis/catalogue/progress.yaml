# Lines that show the progress of a process, and fatal lines.

- id: phase-warming-up
  kind: phase
  phase: warming up
  match:
    - Capture cuda graph end
    # SGLang now captures several sets of graphs, and prints this after the last.
    - ^max_total_num_tokens=*chunked_prefill_size=
    - Graph capturing finished
    - "init engine (profile, create kv cache, warmup model) took"
    - Start of * warmup
    - Model warmup done
- id: phase-capturing
  kind: phase
  phase: capturing graphs
  match:
    - Capture*cuda graph begin
    - Capturing batches
    - ^Capturing bs=
    - Capturing prefill shape
    - Capturing cuda*graph
    - Creating CUDA graph instances
    - Run generation*only CUDA graph
- id: phase-compiling
  kind: phase
  phase: compiling
  match:
    - Entering DeepGEMM JIT
    - DeepGEMM warmup
    - Dynamo bytecode transform time
    - Compiling a graph for
    - Autotuning process starts
    - Running FlashInfer autotune
    - "^start build ["
    - ^waiting for baton release
- id: phase-loading
  kind: phase
  phase: loading
  match:
    - Load weight begin
    - Starting to load model
    - Loading safetensors
    - Loading*checkpoint shards
    - Loading weights
    - Prefetching*checkpoint files
    - Creating mocker worker
- id: phase-starting
  kind: phase
  phase: starting
  match: ["^non-default args: ", "^args: Namespace(", ^server_args=]

- id: ready
  kind: ready
  match:
    - The server is fired up and ready to roll
    - worker*has been initialized
    - Model registration succeeded
    - Successfully registered LLM
    - Registered base model
    - Model is ready. Have
    - Server is healthy
    - ready to serve client requests
    - ^Server is ready
    - "Router ready | workers"
    - ^Starting vLLM*server* on http
    - ^Server started successfully and ready
- id: serving
  kind: serving
  match:
    - ^Decode batch
    - ^Prefill batch
    - ^Scheduled prefill batch
    - Avg generation throughput
    - POST /v1/* 200
    - POST /generate* 200
    - method=POST*status_code=200
    - request completed*status=success
    - ^Health check successful
    - iter = *num_scheduled_requests
  unless: "Avg generation throughput: 0.0"
- id: finished
  kind: finished
  match:
    - Benchmark completed successfully
    - Sweep completed successfully
    - SA-Bench complete
    - The attempt has ended as succeeded
    - "^concurrency *: * of * requests in"
    - Serving Benchmark Result
    - ^Phase profiling* complete | completed=
    - "^|*Tasks*|Version|*Filter"
  unless: was_cancelled=True

# A false positive fails a healthy job. So each pattern starts the message, which keeps out prompts that quote
# it, and the scanner also skips warnings and the tracebacks that warnings carry.
- id: fatal-engine
  kind: fatal
  match:
    - ^Scheduler hit an exception
    - ^TpModelWorkerClient hit an exception
    - ^DataParallelController hit an exception
    - ^DetokenizerManager hit an exception
    - ^TokenizerManager hit an exception
    - ^Multi*tokenizerRouter hit an exception
    - ^Initialization failed. warmup error
    - ^Received sigquit from a child
    - ^SIGQUIT received. signum
    - ^EngineCore failed to start
    - ^EngineCore encountered a fatal error
    - ^WorkerProc failed
    - ^RayWorkerProc*died unexpectedly
    - ^Worker proc*died unexpectedly
    - ^Engine core proc*died unexpectedly
    - "^MPClient: engine core exited unexpectedly"
    - ^AsyncIOProcManager*proc died unexpectedly
    - "^RuntimeError: Engine core initialization failed"
    - ^vllm.v1.engine.exceptions.EngineDeadError
    - ^Failed to initialize executor
    - "^RuntimeError: Executor worker returned error"
    - ^Error in event loop
    - ^MPI_ABORT was invoked
- id: fatal-process
  kind: fatal
  match:
    - "^Fatal Python error: "
    - ^terminate called after throwing
    - "^what(): "
    - "^Caught signal 11 (Segmentation fault"
    - "^!!!!!!! Segfault encountered"
    - "^slurmstepd*error: Detected*oom*kill event"
    - "^error: Detected*oom*kill event"
    - ^mpirun detected that one or more processes exited
- id: fatal-trtllm-launcher
  kind: fatal
  # The engine has exited, and the other ranks stay blocked, so the step never ends.
  match: "^Rank* Task exit code: "
  unless: "Task exit code: 0"
- id: fatal-gpu
  kind: fatal
  match:
    - "^torch.*OutOfMemoryError: * out of memory"
    - "^RuntimeError: CUDA out of memory"
    - "^RuntimeError: CUDA error: "
    - "^torch.AcceleratorError: "
    - "^RuntimeError: HIP error: "
    - ^Memory access fault by GPU node
    - ^HW Exception by GPU node
    - "^RuntimeError: NCCL error"
    - "^torch.distributed.DistBackendError: NCCL error"
    - "^RuntimeError: DeepEP error: timeout"
