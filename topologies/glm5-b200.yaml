# GLM-5 FP8 on B200: SGLang under Dynamo, disaggregated over NIXL, 2 to 9 nodes.
# The settings are those that SemiAnalysis's InferenceX publishes for this model.
#   slurmserve submit topologies/glm5-b200.yaml:zip_override_8k1k_latency --cluster b200
schema: 2

base:
  observability: {tachometer: {enabled: false}}
  name: glm5-b200
  model: {path: glm5-fp8, container: sglang-0.5.11, precision: fp8}
  resources: {gpu_type: b200, gpus_per_node: 8}
  engine: sglang
  dynamo:
    source: {pypi: 1.1.0}
  services:
    - {name: nats, type: nats}
  health_check: {max_attempts: 360}
  benchmark: {type: sa-bench, isl: 8192, osl: 1024}
  roles:
    prefill:
      nodes: 1
      workers: 1
      env: &env
        DYN_REQUEST_PLANE: nats
        NCCL_CUMEM_ENABLE: "1"
        PYTHONUNBUFFERED: "1"
        SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: "100000"
        SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE: "100000"
        SGLANG_DISAGGREGATION_WAITING_TIMEOUT: "100000"
        SGLANG_MOONCAKE_CUSTOM_MEM_POOL: "True"
        SGLANG_USE_MESSAGE_QUEUE_BROADCASTER: "0"
        TORCH_DISTRIBUTED_DEFAULT_TIMEOUT: "1800"
      args:
        <<:
          - &engine
            served-model-name: GLM-5-FP8
            trust-remote-code: true
            quantization: fp8
            kv-cache-dtype: fp8_e4m3
            context-length: 9600
            tensor-parallel-size: 8
            expert-parallel-size: 1
            disaggregation-transfer-backend: nixl
            nsa-prefill-backend: trtllm
            nsa-decode-backend: trtllm
            moe-runner-backend: flashinfer_trtllm
            enable-flashinfer-allreduce-fusion: true
            disable-radix-cache: true
            enable-metrics: false
            stream-interval: 30
            weight-loader-prefetch-checkpoints: true
            model-loader-extra-config: '{"enable_multithread_load": true}'
          - &dp-attention
            data-parallel-size: 8
            enable-dp-attention: true
            enable-dp-lm-head: true
            load-balance-method: total_tokens
        mem-fraction-static: 0.7
        max-running-requests: 256
        cuda-graph-max-bs: 256
        chunked-prefill-size: 65536
        max-prefill-tokens: 8192
    decode:
      env: *env
      args:
        <<: *engine
        data-parallel-size: 1
        mem-fraction-static: 0.8

# Low latency: several TP8 decode workers with small batches.
zip_override_1k1k_latency:
  benchmark:
    isl: 1024
    concurrencies: [512x256x128x64x32, 16]
  roles:
    decode:
      nodes: 8
      workers: 8
      args:
        max-running-requests: [64, 1]
        cuda-graph-max-bs: [64, 1]

zip_override_8k1k_latency:
  benchmark:
    concurrencies: [256, 256, 200, 128, 64, 12]
  roles:
    decode:
      nodes: [2, 3, 4, 5, 7, 8]
      workers: [2, 3, 4, 5, 7, 8]
      args:
        max-running-requests: [80, 48, 34, 22, 8, 1]
        cuda-graph-max-bs: [80, 48, 34, 22, 8, 1]

# Highest throughput: DP attention on decode too.
zip_override_1k1k_throughput:
  benchmark:
    isl: 1024
    concurrencies: [2576, 1248, 800, 576]
  roles:
    decode:
      nodes: [1, 2, 3, 4]
      workers: [1, 2, 3, 4]
      args:
        <<: *dp-attention
        max-running-requests: [2560, 1232, 784, 560]
        cuda-graph-max-bs: [2560, 1232, 784, 560]

zip_override_8k1k_throughput:
  benchmark:
    concurrencies: [560, 240, 224]
  roles:
    prefill:
      nodes: [2, 1, 1]
      workers: [2, 1, 1]
    decode:
      nodes: [1, 1, 2]
      workers: [1, 1, 2]
      args:
        <<: *dp-attention
        max-running-requests: [544, 224, 208]
        cuda-graph-max-bs: [544, 224, 208]
