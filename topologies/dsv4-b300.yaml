# DeepSeek-V4-Pro on B300: one aggregated SGLang worker under Dynamo, with DSpark and a host cache, 2 nodes.
# The settings are those that SemiAnalysis's InferenceX publishes for this model.
# The benchmark is InferenceX's agentic script: export INFMAX_WORKSPACE as the path of its checkout.
#   slurmserve submit topologies/dsv4-b300.yaml --cluster b300
schema: 2

base:
  observability: {tachometer: {enabled: false}}
  name: dsv4-b300
  model: {path: deepseek-v4-pro-0813, container: sglang-nightly-20260816, precision: fp4}
  resources: {gpu_type: b300}
  engine: sglang
  dynamo:
    source: {rev: 7a4e47ead90ec6b479e397996f6479ce7d251510}
  slurm: {time_limit: "8:00:00"}
  sbatch_directives: {mem: "0", cpus-per-task: "144"}
  srun_options: {mem: "0", container-remap-root: ""}
  health_check: {max_attempts: 1440}
  services:
    - {name: etcd, type: etcd, placement: {node: dedicated}}
    - {name: nats, type: nats, placement: {node: dedicated}, options: {max_payload_mb: 32}}
  frontend:
    enable_multiple_frontends: false
    env: {PIP_BREAK_SYSTEM_PACKAGES: "1"}
    args:
      router-mode: kv
      router-session-affinity-ttl-secs: 14400
      active-decode-blocks-threshold: None
      active-prefill-tokens-threshold: None
      active-prefill-tokens-threshold-frac: None
  benchmark:
    type: custom
    command: bash /infmax-workspace/benchmarks/multi_node/agentic_srt.sh
    env:
      INFMAX_CONTAINER_WORKSPACE: /infmax-workspace
      RESULT_DIR: /logs/agentic
      PORT: "8000"
      IS_MULTINODE: "false"
      AIPERF_HTTP_X_DYNAMO_SESSION_ID_FROM_CORRELATION_ID: "true"
      AIPERF_USE_DYNAMO_CONV_AWARE_ROUTING: "0"
      AIPERF_REQUIRED_SERVER_METRIC_PREFIX: "sglang:"
  roles:
    agg:
      nodes: 1
      workers: 1
      kv_events: true
      env:
        PIP_BREAK_SYSTEM_PACKAGES: "1"
        SGLANG_DEFAULT_THINKING: "1"
        SGLANG_DSV4_REASONING_EFFORT: high
        SGLANG_ENABLE_UNIFIED_RADIX_TREE: "1"
        SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK: "9216"
        SGLANG_OPT_DEEPGEMM_MEGA_MOE_USE_FP4_ACTS: "1"
        SGLANG_OPT_DEEPGEMM_MEGA_MOE_USE_MXF4_KIND: "1"
        SGLANG_OPT_SWA_SPLIT_LEAF_ON_INSERT: "1"
        SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS: "1"
        SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2: "0"
        SGLANG_OPT_USE_DEEPGEMM_MEGA_MOE: "1"
        SGLANG_OPT_USE_JIT_INDEXER_METADATA: "1"
        SGLANG_OPT_USE_JIT_NORM: "1"
        SGLANG_OPT_USE_TOPK_V2: "1"
        SGLANG_RAGGED_VERIFY_MODE: static
      args:
        served-model-name: deepseek-ai/DeepSeek-V4-Pro-0813
        trust-remote-code: true
        enable-dp-attention: true
        enable-dp-lm-head: true
        moe-dense-tp-size: 1
        moe-a2a-backend: megamoe
        load-balance-method: total_tokens
        swa-full-tokens-ratio: 0.02
        max-prefill-tokens: 8192
        enable-prefill-delayer: true
        prefill-delayer-max-delay-passes: 30
        speculative-algorithm: DSPARK
        speculative-dspark-block-size: 6
        speculative-num-steps: 1
        speculative-eagle-topk: 1
        speculative-num-draft-tokens: 7
        enable-hierarchical-cache: true
        hicache-write-policy: write_back
        hicache-io-backend: direct
        hicache-mem-layout: page_first_direct
        enable-cache-report: true
        stream-interval: 20
        incremental-streaming-output: true
        watchdog-timeout: 1800
        weight-loader-drop-cache-after-load: true

zip_override_dep:
  name: [dsv4-b300-dep4, dsv4-b300-dep8]
  resources: {gpus_per_node: [4, 8]}
  benchmark:
    env: {TP: [4, 8]}
  roles:
    agg:
      args:
        tp-size: [4, 8]
        dp-size: [4, 8]
        ep-size: [4, 8]
        mem-fraction-static: [0.94, 0.85]
        chunked-prefill-size: [32768, 65536]
        max-running-requests: [128, 1152]
        cuda-graph-max-bs: [32, 144]
        # A multiple of the GPU's own KV pool, which the weights leave tiny on four GPUs.
        hicache-ratio: [75, 1.5]
