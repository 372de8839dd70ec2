# DeepSeek-V4-Pro FP4 on GB300: SGLang under Dynamo, with MTP, aggregated and disaggregated, 1 to 15 nodes.
# The settings are those that SemiAnalysis's InferenceX publishes for this model.
# The benchmark is InferenceX's agentic script: export INFMAX_WORKSPACE as the path of its checkout.
#   slurmserve submit topologies/dsv4-gb300.yaml:zip_override_dep16 --cluster gb300
schema: 2

x-env: &env
  PIP_BREAK_SYSTEM_PACKAGES: "1"
  SGLANG_DEFAULT_THINKING: "1"
  SGLANG_DSV4_REASONING_EFFORT: high
  SGLANG_JIT_DEEPGEMM_PRECOMPILE: "1"
  SGLANG_OPT_SWA_SPLIT_LEAF_ON_INSERT: "1"
  SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS: "1"
  SGLANG_OPT_USE_ONLINE_COMPRESS: "0"

x-engine: &engine
  served-model-name: deepseek-ai/DeepSeek-V4-Pro
  trust-remote-code: true
  disable-flashinfer-autotune: true
  speculative-algorithm: EAGLE
  speculative-num-steps: 3
  speculative-eagle-topk: 1
  speculative-num-draft-tokens: 4

base:
  observability: {tachometer: {enabled: false}}
  name: dsv4-gb300
  model: {path: deepseek-v4-pro, container: sglang-nightly-20260821, precision: fp4}
  resources: {gpu_type: gb300, gpus_per_node: 4}
  engine: sglang
  dynamo:
    source: {wheel: 1.4.0}
  sbatch_directives: {mem: "0", cpus-per-task: "144"}
  srun_options: {mem: "0", container-remap-root: ""}
  health_check: {max_attempts: 1440}
  services:
    - {name: etcd, type: etcd, placement: {node: dedicated}}
    - {name: nats, type: nats, placement: {node: dedicated}, options: {max_payload_mb: 32}}
  frontend:
    num_additional_frontends: 4
    nginx_session_affinity: true
    env: {PIP_BREAK_SYSTEM_PACKAGES: "1"}
    args:
      router-mode: kv
      router-session-affinity-ttl-secs: 3600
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
      IS_MULTINODE: "true"
      AIPERF_HTTP_X_DYNAMO_SESSION_ID_FROM_CORRELATION_ID: "true"
      AIPERF_USE_DYNAMO_CONV_AWARE_ROUTING: "0"
      AIPERF_REQUIRED_SERVER_METRIC_PREFIX: "sglang:"
      AIPERF_DATASET_MMAP_CACHE_DIR: /aiperf_mmap_cache
      HF_HUB_CACHE: /hf_hub_cache
  roles:
    prefill:
      nodes: 2
      workers: 1
      gpus: 8
      env:
        <<: &disaggregated-env
          <<: *env
          DYN_LOG: info,dynamo_runtime::pipeline::network::ingress::push_handler=warn
          MC_FORCE_MNNVL: "1"
          NCCL_CUMEM_ENABLE: "1"
          NCCL_MNNVL_ENABLE: "1"
          NCCL_MNNVL_UUID_QUERY_TIMEOUT: "100000"
          NCCL_TIMEOUT: "100000"
          PYTHONUNBUFFERED: "1"
          SGLANG_DG_CACHE_DIR: /configs/deepgemm_cache
          SGLANG_DISABLE_TP_MEMORY_INBALANCE_CHECK: "1"
          SGLANG_DISAGGREGATION_WAITING_TIMEOUT: "900"
          SGLANG_ENABLE_UNIFIED_RADIX_TREE: "1"
          SGLANG_JIT_DEEPGEMM_FAST_WARMUP: "1"
          SGLANG_LOG_FORWARD_ITERS: "1"
          SGLANG_LOG_MS: "1"
          SGLANG_MOONCAKE_CUSTOM_MEM_POOL: "True"
          SGLANG_OPT_DEEPGEMM_MEGA_MOE_USE_FP4_ACTS: "1"
          SGLANG_OPT_DEEPGEMM_MEGA_MOE_USE_MXF4_KIND: "1"
          SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW: "1"
          SGLANG_REQUEST_STATE_WAIT_TIMEOUT: "60"
        SGLANG_DSV4_MHC_PREWARM: "1"
        SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK: "9216"
        SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2: "1"
        SGLANG_OPT_USE_DEEPGEMM_MEGA_MOE: "1"
      args:
        <<:
          - &disaggregated
            <<: *engine
            disaggregation-transfer-backend: mooncake
            load-balance-method: total_tokens
            mem-fraction-static: 0.9
            swa-full-tokens-ratio: 0.02
            stream-interval: 60
            watchdog-timeout: 86400
            model-loader-extra-config: '{"enable_multithread_load":true,"num_threads":8}'
          - &dep {enable-dp-attention: true, enable-dp-lm-head: true, moe-dense-tp-size: 1, moe-a2a-backend: megamoe}
          - {tp-size: 8, dp-size: 8, ep-size: 8}
        chunked-prefill-size: 32768
        kv-events-config: '{"publisher":"zmq","topic":"kv-events","endpoint":"tcp://*:5557"}'
        enable-hierarchical-cache: true
        hicache-ratio: 1
        hicache-write-policy: write_back
        hicache-io-backend: direct
    decode:
      workers: 1
      env:
        <<: *disaggregated-env
        SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION: "8"
        SGLANG_OPT_DEEPGEMM_MEGA_MOE: "1"
      args:
        <<: *disaggregated
        kv-events-config: '{"publisher":"zmq","topic":"kv-events","endpoint":"tcp://*:5567"}'

# The lowest latency: one aggregated worker, TP4 on one node or TP8 on two.
zip_override_agg:
  services: [[{name: nats, type: nats, options: {max_payload_mb: 32}}]]
  frontend:
    enable_multiple_frontends: false
    env: {DYN_NATS_REQUEST_TIMEOUT_SECS: "1800"}
  benchmark:
    env: {IS_MULTINODE: "false", TP: [4, 8]}
  roles:
    prefill: null
    decode: null
    agg:
      nodes: [1, 2]
      workers: 1
      env:
        <<: *env
        SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2: "1"
        SGLANG_OPT_USE_JIT_INDEXER_METADATA: "1"
        SGLANG_OPT_USE_JIT_NORM: "1"
        SGLANG_OPT_USE_TOPK_V2: "True"
      args:
        <<: [*engine, {dp-size: 1, ep-size: 1}]
        tp-size: [4, 8]
        max-running-requests: [32, 4]
        cuda-graph-max-bs-decode: [32, 4]
        moe-runner-backend: flashinfer_mxfp4
        mem-fraction-static: 0.94
        swa-full-tokens-ratio: 0.1
        chunked-prefill-size: 8192
        max-prefill-tokens: 8192
        scheduler-recv-interval: 30
        stream-interval: 10
        watchdog-timeout: 1000000

# One TP4 decode worker.
override_tp4:
  roles:
    prefill:
      args: {max-running-requests: 128, cuda-graph-max-bs: 128}
    decode:
      nodes: 1
      env:
        SGLANG_DISABLE_DRAFT_EXTEND_CUDA_GRAPH: "1"
        SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK: "2048"
      args:
        <<: {tp-size: 4, dp-size: 1, ep-size: 1}
        moe-runner-backend: flashinfer_mxfp4
        max-running-requests: 128
        cuda-graph-max-bs: 128

# One DEP16 decode worker, fed by 1 to 5 prefill workers.
zip_override_dep16:
  frontend:
    env: {DYN_TCP_REQUEST_TIMEOUT: [null, null, null, "60"]}
  roles:
    prefill:
      nodes: [2, 4, 6, 10]
      workers: [1, 2, 3, 5]
      args:
        max-running-requests: [256, 256, 512, 1024]
        cuda-graph-max-bs: [256, 256, 512, 1024]
    decode:
      nodes: 4
      env:
        SGLANG_DSV4_MHC_PREWARM: [null, "1", null, null]
        SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK: "4096"
      args:
        <<: [*dep, {tp-size: 16, dp-size: 16, ep-size: 16}]
        max-running-requests: 3072
        cuda-graph-max-bs: [256, 256, 512, 1024]
