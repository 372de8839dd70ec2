# DeepSeek-V4-Pro FP8 on H100: vLLM under Dynamo, with workers that span nodes, 2 to 9 nodes.
# The settings come from an unfinished bring-up in SemiAnalysis's InferenceX: not all are known to run.
# The setup script is srt-slurm's, and must lie in the cluster's configs folder.
#   slurmserve submit topologies/dsv4-h100.yaml:zip_override_agg --cluster h100
schema: 2

x-engine: &engine
  served-model-name: deepseek-ai/DeepSeek-V4-Pro
  trust-remote-code: true
  tokenizer-mode: deepseek_v4
  reasoning-parser: deepseek_v4
  kv-cache-dtype: fp8
  block-size: 256
  enable-expert-parallel: true
  no-enable-prefix-caching: true
  no-enable-flashinfer-autotune: true
  max-num-batched-tokens: 16384
  compilation-config: '{"cudagraph_mode":"FULL_AND_PIECEWISE","custom_ops":["all"]}'

x-env: &env
  NCCL_CUMEM_ENABLE: "1"
  PYTORCH_CUDA_ALLOC_CONF: expandable_segments:True
  TILELANG_CLEANUP_TEMP_FILES: "1"
  UCX_MEMTYPE_CACHE: "n"
  UCX_MEMTYPE_REG_WHOLE: "n"
  UCX_NET_DEVICES: all
  VLLM_SERVER_DEV_MODE: "1"

base:
  observability: {tachometer: {enabled: false}}
  name: dsv4-h100
  model: {path: deepseek-v4-pro, container: vllm-0.21.0, precision: fp8}
  resources: {gpu_type: h100, gpus_per_node: 8}
  engine: {type: vllm, connector: none}
  dynamo:
    source: {wheel: 1.2.0.dev20260426}
  setup_script: vllm-container-deps.sh
  slurm: {time_limit: "8:00:00"}
  sbatch_directives: {mem: "0", cpus-per-task: "144"}
  health_check: {max_attempts: 1440}
  services:
    - {name: nats, type: nats}
  frontend: {enable_multiple_frontends: false}
  benchmark:
    type: sa-bench
    isl: 1024
    osl: 1024
    custom_tokenizer: sa_bench_tokenizers.vllm_deepseek_v4.VLLMDeepseekV4Tokenizer

# The weights do not fit one node, and TP16 would cut their FP8 blocks, so layers are split across nodes.
zip_override_agg:
  name: [dsv4-h100-1k1k-pp2, dsv4-h100-1k1k-pp4, dsv4-h100-8k1k-pp2, dsv4-h100-8k1k-pp4]
  benchmark:
    isl: [1024, 1024, 8192, 8192]
    concurrencies:
      - 1x2x4x8x16x32x64x128x256x512
      - 1x2x4x8x16x32x64x128x256
      - 1x2x4x8x16x32x64x128
      - 1x2x4x8x16x32x64x128
  roles:
    agg:
      nodes: [2, 4, 2, 4]
      workers: 1
      env: *env
      args:
        <<: *engine
        tensor-parallel-size: 8
        pipeline-parallel-size: [2, 4, 2, 4]
        max-model-len: [2304, 2304, 9472, 9472]
        max-num-seqs: [256, 256, 64, 128]
        gpu-memory-utilization: 0.92

# Highest throughput: one DP32 worker for each role, over NIXL.
override_dep32:
  benchmark: {concurrencies: [512, 1024, 2048]}
  services:
    - {name: etcd, type: etcd, placement: {node: dedicated}}
    - {name: nats, type: nats, placement: {node: dedicated}}
  roles:
    prefill:
      <<: &role
        nodes: 4
        workers: 1
        env: {<<: *env, VLLM_ENGINE_READY_TIMEOUT_S: "3600"}
      args:
        <<: &dep32
          <<: *engine
          tensor-parallel-size: 1
          pipeline-parallel-size: 1
          data-parallel-size: 32
          kv-transfer-config: '{"kv_connector":"NixlConnector","kv_role":"kv_both"}'
          enable-sleep-mode: true
          gpu-memory-utilization: 0.9
          max-model-len: 2304
        max-num-seqs: 16
        compilation-config: '{"cudagraph_mode":"FULL_DECODE_ONLY","mode":0}'
    decode:
      <<: *role
      args: {<<: *dep32, max-num-seqs: 256, max-num-batched-tokens: 512}
