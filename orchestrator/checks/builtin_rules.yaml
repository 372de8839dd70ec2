# Settings that are known to fail. docs/checks.md describes the format, for a site's own rules.

deepep-nvfp4-prefill:
  severity: error
  when:
    args.moe-a2a-backend: deepep
    engine: sglang
    role: [prefill, agg]
    quantization: {matches: "modelopt_fp4|nvfp4"}
    args.deepep-mode: {not: low_latency}
  message: >-
    SGLang's DeepEP handles NVFP4 weights only in low-latency dispatch, so {role} dies in its first forward
    pass with "not enough values to unpack (expected 6, got 5)"
  fix: On {role}, remove `moe-a2a-backend` and set `moe-runner-backend` to flashinfer_trtllm.

draft-moe-backend:
  severity: error
  when:
    args.moe-a2a-backend: flashinfer
    engine: sglang
    args.speculative-algorithm: [EAGLE, NEXTN]
    args.speculative-draft-model-path: null
    quantization: {matches: "modelopt_fp4|nvfp4"}
  any:
    - args.speculative-moe-a2a-backend: [null, flashinfer]
    - args.speculative-moe-runner-backend: null
  message: >-
    the unquantized MTP draft layer of {role} inherits FlashInfer's MoE backends, and fails with "Pre-permute
    function for flashinfer to triton is not registered"
  fix: Set `speculative-moe-a2a-backend` to none and `speculative-moe-runner-backend` to triton.

dynamo-too-old:
  severity: error
  when:
    frontend: dynamo
    version.dynamo: {below: 1.2.1}
    engine: {not: mocker}
  any:
    # By its name alone, a model is only held to this where requests go through its template.
    - model: {matches: "glm-?5\\.[1-9]"}
      benchmark: {not: [sa-bench, sglang-bench]}
    - chat_template_dot_index: true
  at: version.dynamo
  message: >-
    Dynamo {version.dynamo} cannot parse the `.0` indexing in this model's chat template: the workers look
    healthy, and the frontend fails with "unexpected float, expected identifier or integer"
  fix: Use Dynamo 1.2.1 or later.

mnnvl-env:
  severity: warning
  when:
    nodes: {at_least: 2}
    gpu_type: [gb200, gb300]
    engine: [sglang, vllm]
  any:
    - env.NCCL_MNNVL_ENABLE: null
    - env.NCCL_CUMEM_ENABLE: null
  at: env.NCCL_MNNVL_ENABLE
  message: >-
    each {role} worker spans {nodes} {gpu_type} nodes without both NCCL_MNNVL_ENABLE and NCCL_CUMEM_ENABLE,
    so it may not use multi-node NVLink, and start-up may hang
  fix: Set both to "1" in the role's `env`.

pipeline-prefill:
  severity: warning
  when:
    pp: {at_least: 2}
    engine: vllm
    role: prefill
    connector: {matches: NixlConnector}
  message: >-
    pipeline-parallel prefill with NIXL has stalled on long prompts: about 300 s of silence, then EngineCore
    dies
  fix: Use tensor or data parallelism on prefill, or first try one request of the full input length.

keep-alive:
  severity: warning
  when:
    env.SGLANG_TIMEOUT_KEEP_ALIVE: {not: {at_least: 301}}
    engine: sglang
    role: {not: prefill}
    frontend: [sglang, sglang-router]
    benchmark: [custom, mooncake-router, trace-replay]
    # These clients open a connection for each request.
    command: {not: {matches: "fixed_sequence|bench(mark)?_serving"}}
  message: >-
    SGLang closes an idle connection after 5 s by default, and AIPerf keeps one for 300 s, so requests fail
    with ECONNRESET
  fix: Set SGLANG_TIMEOUT_KEEP_ALIVE to "900" in the `env` of each role.

offload-backend:
  severity: error
  when:
    benchmark.env.KV_OFFLOADING: dram
    benchmark.env.KV_OFFLOAD_BACKEND: [null, ""]
    # A workflow derives the backend's name and its metadata from one setting.
    benchmark.env.KV_OFFLOAD_BACKEND_METADATA: [null, ""]
    benchmark: custom
  message: the benchmark stops after bring-up with "KV_OFFLOAD_BACKEND is required when KV_OFFLOADING=dram"
  fix: Set KV_OFFLOAD_BACKEND in `benchmark.env`, or export it.
