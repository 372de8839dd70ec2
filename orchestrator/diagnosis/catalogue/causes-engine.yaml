# The engines, and the services around them.

- id: bad-argument
  match:
    - "error: unrecognized arguments"
    - "error: argument "
    - "error: ambiguous option"
    - "error: the following arguments are required"
    - "Error: No such option"
    - "Error: Invalid value for"
  shared: recipe
  cause: The program in this image does not accept one of its arguments.
  advice: Remove or rename the flag. `slurmserve check` tries the flags against the image's own parser.
- id: dp-rank
  match: data_parallel_rank*must be in range
  shared: recipe
  cause: More data-parallel ranks were started than `data-parallel-size` allows.
  advice: Make tensor × data parallel size equal the worker's GPUs, with one process for each rank.
- id: quantisation-blocks
  match: is not divisible by weight quantization block
  shared: recipe
  cause: The tensor-parallel size cuts through the checkpoint's quantisation blocks.
  advice: Use a smaller tensor-parallel size, or expert parallelism.
- id: deepep-nvfp4
  match: not enough values to unpack (expected 6, got 5)
  shared: recipe
  cause: SGLang's DeepEP with NVFP4 handles only low-latency dispatch, which prefill does not use.
  advice: On prefill, drop `moe-a2a-backend` and set `moe-runner-backend` to `flashinfer_trtllm`.
- id: draft-all-to-all
  match: Pre-permute function for*is not registered
  shared: recipe
  cause: The unquantised draft layer inherited an all-to-all backend that its MoE runner cannot use.
  advice: Set `speculative-moe-a2a-backend` to `none` and `speculative-moe-runner-backend` to `triton`.
- id: chat-template
  match: unexpected float, expected identifier or integer
  shared: image
  cause: This Dynamo cannot parse the model's chat template.
  advice: Use Dynamo 1.2.1 or later.
- id: kv-layout
  match: [Page size mismatch, KV cache dtype mismatch, NIXL compatibility hash mismatch]
  shared: recipe
  cause: Prefill and decode disagree on the layout of the KV cache.
  advice: Give both roles the same page size, KV cache type and image.
- id: wrong-gpu-kernels
  match: [no kernel image is available for execution, PTX was compiled with an unsupported toolchain, hipErrorNoBinaryForGpu, "HIP error: invalid device function"]
  shared: image
  cause: The image's kernels were built for another GPU or a newer driver.
  advice: Use an image built for this GPU, such as a CUDA 13 build on B300 and GB300.
- id: old-driver
  match: [CUDA driver version is insufficient, NVIDIA driver on your system is too old, "unsatisfied condition: cuda>="]
  shared: image
  cause: The image needs a newer NVIDIA driver than the nodes have.
  advice: Use an image built for an older CUDA.
- id: kv-cache-too-small
  match:
    - KV cache is needed, which is larger than the available
    - No available memory for the cache blocks
    - is larger than the maximum number of tokens that can be stored in KV cache
    - leave no GPU memory for the KV cache
    - Not enough memory. Please try to increase --mem-fraction-static
  shared: recipe
  cause: The weights leave too little GPU memory for the KV cache.
  advice: Give the worker more GPUs, shorten the context, or raise the engine's share of memory.
- id: gpu-oom-capture
  match: &gpu-oom
    - CUDA out of memory
    - PU out of memory
    - HIP*out of memory
    - OutOfMemory
    - Aborting with error*HSA_STATUS_ERROR_OUT_OF_RESOURCES
    - CUDA*error*out of memory
    - Cuda failure*out of memory
    - CUDA_ERROR_OUT_OF_MEMORY
    - cudaErrorMemoryAllocation
  phase: capturing graphs
  shared: recipe
  cause: The GPU ran out of memory while capturing CUDA graphs.
  advice: Lower the engine's share of memory to about 0.90, and size the graphs for one rank's batch.
- id: gpu-oom-loading
  match: *gpu-oom
  phase: loading
  shared: recipe
  cause: The GPU ran out of memory while loading the model.
  advice: Give the worker more GPUs. Data parallelism repeats the dense layers on every rank.
- id: gpu-oom
  match: *gpu-oom
  shared: recipe
  cause: The GPU ran out of memory.
  advice: Lower the engine's share of memory, the batch size or the prefill chunk size.
- id: deepep-buffer
  match: <= num_max_dispatch_tokens_per_rank
  shared: recipe
  cause: A rank's batch is larger than DeepEP's dispatch buffer.
  advice: >-
    Keep requests for each rank × draft tokens within SGLANG_DEEPEP_NUM_MAX_DISPATCH_TOKENS_PER_RANK, which
    is at most 1,024.
- id: deepep-timeout
  match: ["DeepEP error: timeout (dispatch CPU)", "DeepEP error: CPU recv timeout"]
  family: transient
  retry: same-nodes
  cause: DeepEP gave up on a rank, most likely one that was still compiling DeepGEMM kernels.
  advice: Precompile the kernels and keep their cache on a mount. The fabric is rarely at fault.
- id: memory-profile
  match: Error in memory profiling
  family: transient
  retry: same-nodes
  local: true
  cause: Another process freed GPU memory while the engine was measuring it.
  advice: Try again. If it recurs, check that no two workers share a GPU.
- id: gated-model
  match: [GatedRepoError, trying to access a gated repo, RepositoryNotFoundError, 401 Client Error, 403 Client Error]
  shared: model
  cause: The model's repository does not exist, or needs a token that has access to it.
  advice: Check its name, accept its licence, and set HF_TOKEN.
- id: damaged-weights
  match: [Error while deserializing header, "incomplete metadata, file not fully covered", failed finding central directory]
  shared: model
  cause: A weights file is cut short or damaged.
  advice: Download the model again.

- id: nats-url
  match: NATS server URL is invalid
  family: transient
  retry: same-nodes
  local: true
  cause: The address of NATS is garbled, usually by `srun` messages that a launcher captured with it.
  advice: Keep stderr out of the command that finds the address.
- id: etcd-lease
  match: Unable to refresh lease
  family: transient
  retry: same-nodes
  cause: etcd answered too slowly for a worker to keep its lease, so the worker dropped out.
  advice: Keep etcd's data on a local disk, give it a node of its own, or raise ETCD_LEASE_TTL.
- id: nats-payload
  match: [maximum payload exceeded, Maximum Payload Violation, max payload size exceeded]
  shared: recipe
  cause: A prompt is larger than the messages that NATS accepts.
  advice: Raise NATS's `max_payload` to 15 bytes for each input token, or use the TCP request plane.
- id: keep-alive
  match: ECONNRESET
  kind: vague
  family: transient
  retry: same-nodes
  cause: The server closed an idle connection that the client then used again.
  advice: Set SGLANG_TIMEOUT_KEEP_ALIVE above the client's keep-alive time.
