# GLM-5.2 NVFP4 on GB300: SGLang under Dynamo, disaggregated over Mooncake, with MTP and a host cache on
# prefill, 4 to 17 nodes. The settings are those that SemiAnalysis's InferenceX publishes for this model.
# The benchmark is InferenceX's agentic script: export INFMAX_WORKSPACE as the path of its checkout.
# The cluster's `containers` must say which SGLang image `dynamo-sglang` is.
#   slurmserve submit topologies/glm5.2-gb300.yaml --cluster gb300
schema: 2

base:
  observability: {tachometer: {enabled: false}}
  name: glm5.2-gb300
  model: {path: glm-5.2-fp4, container: dynamo-sglang, precision: fp4}
  resources: {gpu_type: gb300, gpus_per_node: 4}
  engine: sglang
  dynamo:
    source: {wheel: 1.3.0.dev1}
  slurm: {time_limit: "8:00:00"}
  sbatch_directives: {mem: "0", cpus-per-task: "144"}
  srun_options: {mem: "0", container-remap-root: ""}
  health_check: {max_attempts: 1440}
  services:
    - {name: etcd, type: etcd, placement: {node: dedicated}}
    - {name: nats, type: nats, placement: {node: dedicated}, options: {max_payload_mb: 32}}
  frontend:
    num_additional_frontends: 4
    nginx_session_affinity: true
    nginx_session_affinity_header: X-Correlation-ID
    env: {DYN_ROUTER_TEMPERATURE: "10000000", PIP_BREAK_SYSTEM_PACKAGES: "1"}
    args:
      router-mode: kv
      router-reset-states: true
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
      AIPERF_USE_DYNAMO_CONV_AWARE_ROUTING: "1"
      AIPERF_DATASET_MMAP_CACHE_DIR: /aiperf_mmap_cache
      HF_HUB_CACHE: /hf_hub_cache
  roles:
    prefill:
      nodes: 2
      workers: 1
      gpus: 8
      env: &env
        DYN_LOG: info,dynamo_runtime::pipeline::network::ingress::push_handler=warn
        MC_FORCE_MNNVL: "1"
        NCCL_CUMEM_ENABLE: "1"
        NCCL_MNNVL_ENABLE: "1"
        NCCL_MNNVL_UUID_QUERY_TIMEOUT: "100000"
        NCCL_TIMEOUT: "100000"
        PIP_BREAK_SYSTEM_PACKAGES: "1"
        PYTHONUNBUFFERED: "1"
        SGLANG_DG_CACHE_DIR: /configs/deepgemm_cache
        SGLANG_DISABLE_TP_MEMORY_INBALANCE_CHECK: "1"
        SGLANG_DISAGGREGATION_WAITING_TIMEOUT: "900"
        SGLANG_ENABLE_UNIFIED_RADIX_TREE: "1"
        SGLANG_JIT_DEEPGEMM_FAST_WARMUP: "1"
        SGLANG_JIT_DEEPGEMM_PRECOMPILE: "1"
        SGLANG_MOE_NVFP4_DISPATCH: "1"
        SGLANG_MOONCAKE_CUSTOM_MEM_POOL: "True"
        SGLANG_REQUEST_STATE_WAIT_TIMEOUT: "60"
        SGLANG_TIMEOUT_KEEP_ALIVE: "900"
      args:
        <<:
          - &engine
            served-model-name: nvidia/GLM-5.2-NVFP4
            trust-remote-code: true
            quantization: modelopt_fp4
            kv-cache-dtype: fp8_e4m3
            tool-call-parser: glm47
            reasoning-parser: glm45
            disaggregation-transfer-backend: mooncake
            load-balance-method: total_tokens
            nsa-prefill-backend: trtllm
            nsa-decode-backend: trtllm
            fp4-gemm-backend: flashinfer_cutlass
            speculative-algorithm: EAGLE
            speculative-num-steps: 3
            speculative-eagle-topk: 1
            speculative-num-draft-tokens: 4
            enable-metrics: false
            stream-interval: 60
            watchdog-timeout: 86400
            model-loader-extra-config: '{"enable_multithread_load":true,"num_threads":8}'
          - &dp-attention {enable-dp-attention: true, enable-dp-lm-head: true, moe-dense-tp-size: 1}
          - {tp-size: 8, dp-size: 8, ep-size: 8}
        moe-runner-backend: flashinfer_trtllm
        mem-fraction-static: 0.85
        chunked-prefill-size: 32768
        max-prefill-tokens: 8192
        kv-events-config: '{"publisher":"zmq","topic":"kv-events","endpoint":"tcp://*:5557"}'
        enable-hierarchical-cache: true
        hicache-ratio: 0.75
        hicache-write-policy: write_back
        hicache-io-backend: direct
        hicache-mem-layout: page_first_direct
    decode:
      workers: 1
      env: *env
      args:
        <<: *engine
        moe-runner-backend: flashinfer_cutedsl
        mem-fraction-static: 0.75
        cuda-graph-max-bs: 64
        kv-events-config: '{"publisher":"zmq","topic":"kv-events","endpoint":"tcp://*:5567"}'

# Low latency: one TP4 decode worker.
override_tp4:
  roles:
    prefill:
      args: {max-running-requests: 128, cuda-graph-max-bs: 128}
    decode:
      nodes: 1
      args: {tp-size: 4, dp-size: 1, ep-size: 1, max-running-requests: 128}

# One DEP16 decode worker, fed by 1 to 6 prefill workers.
zip_override_dep16:
  roles:
    prefill:
      nodes: [2, 4, 6, 12]
      workers: [1, 2, 3, 6]
      args:
        max-running-requests: [256, 256, 512, 1024]
        cuda-graph-max-bs: [256, 256, 512, 1024]
    decode:
      nodes: 4
      env: {SGLANG_FLASHINFER_NUM_MAX_DISPATCH_TOKENS_PER_RANK: "1024"}
      args:
        <<: [*dp-attention, {tp-size: 16, dp-size: 16, ep-size: 16}]
        max-running-requests: 3072
        moe-a2a-backend: flashinfer
        # The draft layer is not quantized, and cannot use FlashInfer's all-to-all.
        speculative-moe-a2a-backend: none
        speculative-moe-runner-backend: triton
