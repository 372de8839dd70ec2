recipe: topologies/dsv4-h100.yaml
variant: override_dep32
name: dsv4-h100_dep32
nodes: 9
gpus_per_node: 8
sbatch:
- {nodes: '9', ntasks: '9', ntasks-per-node: '1', gpus-per-node: '8', exclusive: '', time: '8:00:00', mem: '0',
  cpus-per-task: '144'}
model: {source: 'hf:deepseek-ai/DeepSeek-V4-Pro', revision: null, weights: true}
images:
  model:
    reference: vllm/vllm-openai:v0.21.0
    dynamo:
      kind: wheel
      value: 1.2.0.dev20260426
      git: null
      patches: []
    baked_script: null
    router_plugin: null
processes:
- role: etcd
  worker: null
  node: 0
  name: etcd
  nodes: [0]
  argv: [etcd, --data-dir=<scratch>/etcd, '--listen-client-urls=http://10.0.0.1:20000', '--advertise-client-urls=http://10.0.0.1:20000',
    '--listen-peer-urls=http://127.0.0.1:20001', '--initial-advertise-peer-urls=http://127.0.0.1:20001', '--initial-cluster=default=http://127.0.0.1:20001',
    --heartbeat-interval=10, --election-timeout=100, --bcrypt-cost=4, --auth-token-ttl=31536000]
  log: etcd.out
  env: {}
  inherited_env: {}
  rank: 0
  gpus: []
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container: null
  preamble: []
  after: []
  lifetime: service
  ready:
  - {kind: etcd, target: 'http://10.0.0.1:20000', status: 200, timeout_s: 300.0}
  critical: true
  timeout_s: null
  url: null
  metrics_url: null
  named_metrics_urls: {}
- role: nats
  worker: null
  node: 0
  name: nats
  nodes: [0]
  argv: [nats-server, --config, <logs>/nats.conf]
  log: nats.out
  env: {}
  inherited_env: {}
  rank: 0
  gpus: []
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container: null
  preamble: []
  after: []
  lifetime: service
  ready:
  - {kind: nats, target: '10.0.0.1:20002', status: 200, timeout_s: 300.0}
  critical: true
  timeout_s: null
  url: null
  metrics_url: null
  named_metrics_urls: {}
- role: prefill
  worker: 0
  node: 1
  name: prefill-0
  nodes: [1]
  argv: [python3, -m, dynamo.vllm, --model, deepseek-ai/DeepSeek-V4-Pro, --served-model-name, deepseek-ai/DeepSeek-V4-Pro,
    --disaggregation-mode, prefill, --data-parallel-address, 10.0.0.2, --data-parallel-rpc-port, '20003', --data-parallel-size-local,
    '8', --data-parallel-hybrid-lb, --data-parallel-start-rank, '0', --request-plane, tcp, --dump-config-to, /logs/prefill-0-r0_config.json,
    --kv-transfer-config, '{"kv_connector":"NixlConnector","kv_role":"kv_both"}', --block-size, '256', --compilation-config,
    '{"cudagraph_mode":"FULL_DECODE_ONLY","mode":0}', --data-parallel-size, '32', --enable-expert-parallel, --enable-sleep-mode,
    --gpu-memory-utilization, '0.9', --kv-cache-dtype, fp8, --max-model-len, '2304', --max-num-batched-tokens, '16384',
    --max-num-seqs, '16', --no-enable-flashinfer-autotune, --no-enable-prefix-caching, --pipeline-parallel-size,
    '1', --reasoning-parser, deepseek_v4, --tensor-parallel-size, '1', --tokenizer-mode, deepseek_v4, --trust-remote-code]
  log: n02_prefill_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20069',
    OTEL_SERVICE_NAME: dynamo-prefill, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.2.0.dev20260426, DYNAMO_WHEEL_NAME: ai_dynamo-1.2.0.dev20260426-py3-none-any.whl,
    DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn', HEAD_NODE_IP: 10.0.0.2, NCCL_CUMEM_ENABLE: '1',
    PYTORCH_CUDA_ALLOC_CONF: 'expandable_segments:True', TILELANG_CLEANUP_TEMP_FILES: '1', UCX_MEMTYPE_CACHE: n,
    UCX_MEMTYPE_REG_WHOLE: n, UCX_NET_DEVICES: all, VLLM_SERVER_DEV_MODE: '1', VLLM_ENGINE_READY_TIMEOUT_S: '3600',
    VLLM_NIXL_SIDE_CHANNEL_HOST: 10.0.0.2, VLLM_NIXL_SIDE_CHANNEL_PORT: '20004', DYN_VLLM_KV_EVENT_PORT: '20036',
    DYN_SYSTEM_PORT: '20068'}
  inherited_env: {}
  rank: 0
  gpus: [0, 1, 2, 3, 4, 5, 6, 7]
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container:
    image: model
    mounts:
    - {source: <logs>, target: /logs, read_only: false}
    workdir: null
    setup_script: /configs/vllm-container-deps.sh
    shared_as: ''
    is_prepared: false
  preamble: [export SLURMSERVE_DYNAMO_WHEEL=1.2.0.dev20260426]
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.2:20068
  metrics_url: http://10.0.0.2:20068/metrics
  named_metrics_urls: {}
- role: prefill
  worker: 0
  node: 2
  name: prefill-0-r1
  nodes: [2]
  argv: [python3, -m, dynamo.vllm, --model, deepseek-ai/DeepSeek-V4-Pro, --served-model-name, deepseek-ai/DeepSeek-V4-Pro,
    --disaggregation-mode, prefill, --data-parallel-address, 10.0.0.2, --data-parallel-rpc-port, '20003', --data-parallel-size-local,
    '8', --data-parallel-hybrid-lb, --data-parallel-start-rank, '8', --request-plane, tcp, --dump-config-to, /logs/prefill-0-r1_config.json,
    --kv-transfer-config, '{"kv_connector":"NixlConnector","kv_role":"kv_both"}', --block-size, '256', --compilation-config,
    '{"cudagraph_mode":"FULL_DECODE_ONLY","mode":0}', --data-parallel-size, '32', --enable-expert-parallel, --enable-sleep-mode,
    --gpu-memory-utilization, '0.9', --kv-cache-dtype, fp8, --max-model-len, '2304', --max-num-batched-tokens, '16384',
    --max-num-seqs, '16', --no-enable-flashinfer-autotune, --no-enable-prefix-caching, --pipeline-parallel-size,
    '1', --reasoning-parser, deepseek_v4, --tensor-parallel-size, '1', --tokenizer-mode, deepseek_v4, --trust-remote-code]
  log: n03_prefill_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20069',
    OTEL_SERVICE_NAME: dynamo-prefill, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.2.0.dev20260426, DYNAMO_WHEEL_NAME: ai_dynamo-1.2.0.dev20260426-py3-none-any.whl,
    DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn', HEAD_NODE_IP: 10.0.0.2, NCCL_CUMEM_ENABLE: '1',
    PYTORCH_CUDA_ALLOC_CONF: 'expandable_segments:True', TILELANG_CLEANUP_TEMP_FILES: '1', UCX_MEMTYPE_CACHE: n,
    UCX_MEMTYPE_REG_WHOLE: n, UCX_NET_DEVICES: all, VLLM_SERVER_DEV_MODE: '1', VLLM_ENGINE_READY_TIMEOUT_S: '3600',
    VLLM_NIXL_SIDE_CHANNEL_HOST: 10.0.0.3, VLLM_NIXL_SIDE_CHANNEL_PORT: '20070', DYN_VLLM_KV_EVENT_PORT: '20102',
    DYN_SYSTEM_PORT: '20134'}
  inherited_env: {}
  rank: 1
  gpus: [0, 1, 2, 3, 4, 5, 6, 7]
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container:
    image: model
    mounts:
    - {source: <logs>, target: /logs, read_only: false}
    workdir: null
    setup_script: /configs/vllm-container-deps.sh
    shared_as: ''
    is_prepared: false
  preamble: [export SLURMSERVE_DYNAMO_WHEEL=1.2.0.dev20260426]
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.3:20134
  metrics_url: http://10.0.0.3:20134/metrics
  named_metrics_urls: {}
- role: prefill
  worker: 0
  node: 3
  name: prefill-0-r2
  nodes: [3]
  argv: [python3, -m, dynamo.vllm, --model, deepseek-ai/DeepSeek-V4-Pro, --served-model-name, deepseek-ai/DeepSeek-V4-Pro,
    --disaggregation-mode, prefill, --data-parallel-address, 10.0.0.2, --data-parallel-rpc-port, '20003', --data-parallel-size-local,
    '8', --data-parallel-hybrid-lb, --data-parallel-start-rank, '16', --request-plane, tcp, --dump-config-to, /logs/prefill-0-r2_config.json,
    --kv-transfer-config, '{"kv_connector":"NixlConnector","kv_role":"kv_both"}', --block-size, '256', --compilation-config,
    '{"cudagraph_mode":"FULL_DECODE_ONLY","mode":0}', --data-parallel-size, '32', --enable-expert-parallel, --enable-sleep-mode,
    --gpu-memory-utilization, '0.9', --kv-cache-dtype, fp8, --max-model-len, '2304', --max-num-batched-tokens, '16384',
    --max-num-seqs, '16', --no-enable-flashinfer-autotune, --no-enable-prefix-caching, --pipeline-parallel-size,
    '1', --reasoning-parser, deepseek_v4, --tensor-parallel-size, '1', --tokenizer-mode, deepseek_v4, --trust-remote-code]
  log: n04_prefill_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20069',
    OTEL_SERVICE_NAME: dynamo-prefill, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.2.0.dev20260426, DYNAMO_WHEEL_NAME: ai_dynamo-1.2.0.dev20260426-py3-none-any.whl,
    DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn', HEAD_NODE_IP: 10.0.0.2, NCCL_CUMEM_ENABLE: '1',
    PYTORCH_CUDA_ALLOC_CONF: 'expandable_segments:True', TILELANG_CLEANUP_TEMP_FILES: '1', UCX_MEMTYPE_CACHE: n,
    UCX_MEMTYPE_REG_WHOLE: n, UCX_NET_DEVICES: all, VLLM_SERVER_DEV_MODE: '1', VLLM_ENGINE_READY_TIMEOUT_S: '3600',
    VLLM_NIXL_SIDE_CHANNEL_HOST: 10.0.0.4, VLLM_NIXL_SIDE_CHANNEL_PORT: '20135', DYN_VLLM_KV_EVENT_PORT: '20167',
    DYN_SYSTEM_PORT: '20199'}
  inherited_env: {}
  rank: 2
  gpus: [0, 1, 2, 3, 4, 5, 6, 7]
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container:
    image: model
    mounts:
    - {source: <logs>, target: /logs, read_only: false}
    workdir: null
    setup_script: /configs/vllm-container-deps.sh
    shared_as: ''
    is_prepared: false
  preamble: [export SLURMSERVE_DYNAMO_WHEEL=1.2.0.dev20260426]
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.4:20199
  metrics_url: http://10.0.0.4:20199/metrics
  named_metrics_urls: {}
- role: prefill
  worker: 0
  node: 4
  name: prefill-0-r3
  nodes: [4]
  argv: [python3, -m, dynamo.vllm, --model, deepseek-ai/DeepSeek-V4-Pro, --served-model-name, deepseek-ai/DeepSeek-V4-Pro,
    --disaggregation-mode, prefill, --data-parallel-address, 10.0.0.2, --data-parallel-rpc-port, '20003', --data-parallel-size-local,
    '8', --data-parallel-hybrid-lb, --data-parallel-start-rank, '24', --request-plane, tcp, --dump-config-to, /logs/prefill-0-r3_config.json,
    --kv-transfer-config, '{"kv_connector":"NixlConnector","kv_role":"kv_both"}', --block-size, '256', --compilation-config,
    '{"cudagraph_mode":"FULL_DECODE_ONLY","mode":0}', --data-parallel-size, '32', --enable-expert-parallel, --enable-sleep-mode,
    --gpu-memory-utilization, '0.9', --kv-cache-dtype, fp8, --max-model-len, '2304', --max-num-batched-tokens, '16384',
    --max-num-seqs, '16', --no-enable-flashinfer-autotune, --no-enable-prefix-caching, --pipeline-parallel-size,
    '1', --reasoning-parser, deepseek_v4, --tensor-parallel-size, '1', --tokenizer-mode, deepseek_v4, --trust-remote-code]
  log: n05_prefill_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20069',
    OTEL_SERVICE_NAME: dynamo-prefill, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.2.0.dev20260426, DYNAMO_WHEEL_NAME: ai_dynamo-1.2.0.dev20260426-py3-none-any.whl,
    DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn', HEAD_NODE_IP: 10.0.0.2, NCCL_CUMEM_ENABLE: '1',
    PYTORCH_CUDA_ALLOC_CONF: 'expandable_segments:True', TILELANG_CLEANUP_TEMP_FILES: '1', UCX_MEMTYPE_CACHE: n,
    UCX_MEMTYPE_REG_WHOLE: n, UCX_NET_DEVICES: all, VLLM_SERVER_DEV_MODE: '1', VLLM_ENGINE_READY_TIMEOUT_S: '3600',
    VLLM_NIXL_SIDE_CHANNEL_HOST: 10.0.0.5, VLLM_NIXL_SIDE_CHANNEL_PORT: '20200', DYN_VLLM_KV_EVENT_PORT: '20232',
    DYN_SYSTEM_PORT: '20264'}
  inherited_env: {}
  rank: 3
  gpus: [0, 1, 2, 3, 4, 5, 6, 7]
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container:
    image: model
    mounts:
    - {source: <logs>, target: /logs, read_only: false}
    workdir: null
    setup_script: /configs/vllm-container-deps.sh
    shared_as: ''
    is_prepared: false
  preamble: [export SLURMSERVE_DYNAMO_WHEEL=1.2.0.dev20260426]
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.5:20264
  metrics_url: http://10.0.0.5:20264/metrics
  named_metrics_urls: {}
- role: decode
  worker: 0
  node: 5
  name: decode-0
  nodes: [5]
  argv: [python3, -m, dynamo.vllm, --model, deepseek-ai/DeepSeek-V4-Pro, --served-model-name, deepseek-ai/DeepSeek-V4-Pro,
    --disaggregation-mode, decode, --data-parallel-address, 10.0.0.6, --data-parallel-rpc-port, '20265', --data-parallel-size-local,
    '8', --data-parallel-hybrid-lb, --data-parallel-start-rank, '0', --request-plane, tcp, --dump-config-to, /logs/decode-0-r0_config.json,
    --kv-transfer-config, '{"kv_connector":"NixlConnector","kv_role":"kv_both"}', --block-size, '256', --compilation-config,
    '{"cudagraph_mode":"FULL_AND_PIECEWISE","custom_ops":["all"]}', --data-parallel-size, '32', --enable-expert-parallel,
    --enable-sleep-mode, --gpu-memory-utilization, '0.9', --kv-cache-dtype, fp8, --max-model-len, '2304', --max-num-batched-tokens,
    '512', --max-num-seqs, '256', --no-enable-flashinfer-autotune, --no-enable-prefix-caching, --pipeline-parallel-size,
    '1', --reasoning-parser, deepseek_v4, --tensor-parallel-size, '1', --tokenizer-mode, deepseek_v4, --trust-remote-code]
  log: n06_decode_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20069',
    OTEL_SERVICE_NAME: dynamo-decode, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.2.0.dev20260426, DYNAMO_WHEEL_NAME: ai_dynamo-1.2.0.dev20260426-py3-none-any.whl,
    DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn', HEAD_NODE_IP: 10.0.0.2, NCCL_CUMEM_ENABLE: '1',
    PYTORCH_CUDA_ALLOC_CONF: 'expandable_segments:True', TILELANG_CLEANUP_TEMP_FILES: '1', UCX_MEMTYPE_CACHE: n,
    UCX_MEMTYPE_REG_WHOLE: n, UCX_NET_DEVICES: all, VLLM_SERVER_DEV_MODE: '1', VLLM_ENGINE_READY_TIMEOUT_S: '3600',
    VLLM_NIXL_SIDE_CHANNEL_HOST: 10.0.0.6, VLLM_NIXL_SIDE_CHANNEL_PORT: '20266', DYN_VLLM_KV_EVENT_PORT: '20298',
    DYN_SYSTEM_PORT: '20330'}
  inherited_env: {}
  rank: 0
  gpus: [0, 1, 2, 3, 4, 5, 6, 7]
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container:
    image: model
    mounts:
    - {source: <logs>, target: /logs, read_only: false}
    workdir: null
    setup_script: /configs/vllm-container-deps.sh
    shared_as: ''
    is_prepared: false
  preamble: [export SLURMSERVE_DYNAMO_WHEEL=1.2.0.dev20260426]
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.6:20330
  metrics_url: http://10.0.0.6:20330/metrics
  named_metrics_urls: {}
- role: decode
  worker: 0
  node: 6
  name: decode-0-r1
  nodes: [6]
  argv: [python3, -m, dynamo.vllm, --model, deepseek-ai/DeepSeek-V4-Pro, --served-model-name, deepseek-ai/DeepSeek-V4-Pro,
    --disaggregation-mode, decode, --data-parallel-address, 10.0.0.6, --data-parallel-rpc-port, '20265', --data-parallel-size-local,
    '8', --data-parallel-hybrid-lb, --data-parallel-start-rank, '8', --request-plane, tcp, --dump-config-to, /logs/decode-0-r1_config.json,
    --kv-transfer-config, '{"kv_connector":"NixlConnector","kv_role":"kv_both"}', --block-size, '256', --compilation-config,
    '{"cudagraph_mode":"FULL_AND_PIECEWISE","custom_ops":["all"]}', --data-parallel-size, '32', --enable-expert-parallel,
    --enable-sleep-mode, --gpu-memory-utilization, '0.9', --kv-cache-dtype, fp8, --max-model-len, '2304', --max-num-batched-tokens,
    '512', --max-num-seqs, '256', --no-enable-flashinfer-autotune, --no-enable-prefix-caching, --pipeline-parallel-size,
    '1', --reasoning-parser, deepseek_v4, --tensor-parallel-size, '1', --tokenizer-mode, deepseek_v4, --trust-remote-code]
  log: n07_decode_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20069',
    OTEL_SERVICE_NAME: dynamo-decode, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.2.0.dev20260426, DYNAMO_WHEEL_NAME: ai_dynamo-1.2.0.dev20260426-py3-none-any.whl,
    DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn', HEAD_NODE_IP: 10.0.0.2, NCCL_CUMEM_ENABLE: '1',
    PYTORCH_CUDA_ALLOC_CONF: 'expandable_segments:True', TILELANG_CLEANUP_TEMP_FILES: '1', UCX_MEMTYPE_CACHE: n,
    UCX_MEMTYPE_REG_WHOLE: n, UCX_NET_DEVICES: all, VLLM_SERVER_DEV_MODE: '1', VLLM_ENGINE_READY_TIMEOUT_S: '3600',
    VLLM_NIXL_SIDE_CHANNEL_HOST: 10.0.0.7, VLLM_NIXL_SIDE_CHANNEL_PORT: '20331', DYN_VLLM_KV_EVENT_PORT: '20363',
    DYN_SYSTEM_PORT: '20395'}
  inherited_env: {}
  rank: 1
  gpus: [0, 1, 2, 3, 4, 5, 6, 7]
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container:
    image: model
    mounts:
    - {source: <logs>, target: /logs, read_only: false}
    workdir: null
    setup_script: /configs/vllm-container-deps.sh
    shared_as: ''
    is_prepared: false
  preamble: [export SLURMSERVE_DYNAMO_WHEEL=1.2.0.dev20260426]
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.7:20395
  metrics_url: http://10.0.0.7:20395/metrics
  named_metrics_urls: {}
- role: decode
  worker: 0
  node: 7
  name: decode-0-r2
  nodes: [7]
  argv: [python3, -m, dynamo.vllm, --model, deepseek-ai/DeepSeek-V4-Pro, --served-model-name, deepseek-ai/DeepSeek-V4-Pro,
    --disaggregation-mode, decode, --data-parallel-address, 10.0.0.6, --data-parallel-rpc-port, '20265', --data-parallel-size-local,
    '8', --data-parallel-hybrid-lb, --data-parallel-start-rank, '16', --request-plane, tcp, --dump-config-to, /logs/decode-0-r2_config.json,
    --kv-transfer-config, '{"kv_connector":"NixlConnector","kv_role":"kv_both"}', --block-size, '256', --compilation-config,
    '{"cudagraph_mode":"FULL_AND_PIECEWISE","custom_ops":["all"]}', --data-parallel-size, '32', --enable-expert-parallel,
    --enable-sleep-mode, --gpu-memory-utilization, '0.9', --kv-cache-dtype, fp8, --max-model-len, '2304', --max-num-batched-tokens,
    '512', --max-num-seqs, '256', --no-enable-flashinfer-autotune, --no-enable-prefix-caching, --pipeline-parallel-size,
    '1', --reasoning-parser, deepseek_v4, --tensor-parallel-size, '1', --tokenizer-mode, deepseek_v4, --trust-remote-code]
  log: n08_decode_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20069',
    OTEL_SERVICE_NAME: dynamo-decode, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.2.0.dev20260426, DYNAMO_WHEEL_NAME: ai_dynamo-1.2.0.dev20260426-py3-none-any.whl,
    DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn', HEAD_NODE_IP: 10.0.0.2, NCCL_CUMEM_ENABLE: '1',
    PYTORCH_CUDA_ALLOC_CONF: 'expandable_segments:True', TILELANG_CLEANUP_TEMP_FILES: '1', UCX_MEMTYPE_CACHE: n,
    UCX_MEMTYPE_REG_WHOLE: n, UCX_NET_DEVICES: all, VLLM_SERVER_DEV_MODE: '1', VLLM_ENGINE_READY_TIMEOUT_S: '3600',
    VLLM_NIXL_SIDE_CHANNEL_HOST: 10.0.0.8, VLLM_NIXL_SIDE_CHANNEL_PORT: '20396', DYN_VLLM_KV_EVENT_PORT: '20428',
    DYN_SYSTEM_PORT: '20460'}
  inherited_env: {}
  rank: 2
  gpus: [0, 1, 2, 3, 4, 5, 6, 7]
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container:
    image: model
    mounts:
    - {source: <logs>, target: /logs, read_only: false}
    workdir: null
    setup_script: /configs/vllm-container-deps.sh
    shared_as: ''
    is_prepared: false
  preamble: [export SLURMSERVE_DYNAMO_WHEEL=1.2.0.dev20260426]
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.8:20460
  metrics_url: http://10.0.0.8:20460/metrics
  named_metrics_urls: {}
- role: decode
  worker: 0
  node: 8
  name: decode-0-r3
  nodes: [8]
  argv: [python3, -m, dynamo.vllm, --model, deepseek-ai/DeepSeek-V4-Pro, --served-model-name, deepseek-ai/DeepSeek-V4-Pro,
    --disaggregation-mode, decode, --data-parallel-address, 10.0.0.6, --data-parallel-rpc-port, '20265', --data-parallel-size-local,
    '8', --data-parallel-hybrid-lb, --data-parallel-start-rank, '24', --request-plane, tcp, --dump-config-to, /logs/decode-0-r3_config.json,
    --kv-transfer-config, '{"kv_connector":"NixlConnector","kv_role":"kv_both"}', --block-size, '256', --compilation-config,
    '{"cudagraph_mode":"FULL_AND_PIECEWISE","custom_ops":["all"]}', --data-parallel-size, '32', --enable-expert-parallel,
    --enable-sleep-mode, --gpu-memory-utilization, '0.9', --kv-cache-dtype, fp8, --max-model-len, '2304', --max-num-batched-tokens,
    '512', --max-num-seqs, '256', --no-enable-flashinfer-autotune, --no-enable-prefix-caching, --pipeline-parallel-size,
    '1', --reasoning-parser, deepseek_v4, --tensor-parallel-size, '1', --tokenizer-mode, deepseek_v4, --trust-remote-code]
  log: n09_decode_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20069',
    OTEL_SERVICE_NAME: dynamo-decode, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.2.0.dev20260426, DYNAMO_WHEEL_NAME: ai_dynamo-1.2.0.dev20260426-py3-none-any.whl,
    DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn', HEAD_NODE_IP: 10.0.0.2, NCCL_CUMEM_ENABLE: '1',
    PYTORCH_CUDA_ALLOC_CONF: 'expandable_segments:True', TILELANG_CLEANUP_TEMP_FILES: '1', UCX_MEMTYPE_CACHE: n,
    UCX_MEMTYPE_REG_WHOLE: n, UCX_NET_DEVICES: all, VLLM_SERVER_DEV_MODE: '1', VLLM_ENGINE_READY_TIMEOUT_S: '3600',
    VLLM_NIXL_SIDE_CHANNEL_HOST: 10.0.0.9, VLLM_NIXL_SIDE_CHANNEL_PORT: '20461', DYN_VLLM_KV_EVENT_PORT: '20493',
    DYN_SYSTEM_PORT: '20525'}
  inherited_env: {}
  rank: 3
  gpus: [0, 1, 2, 3, 4, 5, 6, 7]
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container:
    image: model
    mounts:
    - {source: <logs>, target: /logs, read_only: false}
    workdir: null
    setup_script: /configs/vllm-container-deps.sh
    shared_as: ''
    is_prepared: false
  preamble: [export SLURMSERVE_DYNAMO_WHEEL=1.2.0.dev20260426]
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.9:20525
  metrics_url: http://10.0.0.9:20525/metrics
  named_metrics_urls: {}
- role: frontend
  worker: null
  node: 1
  name: frontend-0
  nodes: [1]
  argv: [python3, -m, dynamo.frontend, --http-port, '8000']
  log: n02_frontend_0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20069',
    OTEL_SERVICE_NAME: dynamo-frontend, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.2.0.dev20260426, DYNAMO_WHEEL_NAME: ai_dynamo-1.2.0.dev20260426-py3-none-any.whl}
  inherited_env: {}
  rank: 0
  gpus: []
  uneven_gpus: []
  tasks: 1
  mpi: pmix
  srun_options: {mem: '0', whole: ''}
  container:
    image: model
    mounts:
    - {source: <logs>, target: /logs, read_only: false}
    workdir: null
    setup_script: /configs/vllm-container-deps.sh
    shared_as: ''
    is_prepared: false
  preamble: [export SLURMSERVE_DYNAMO_WHEEL=1.2.0.dev20260426]
  after: [etcd, nats]
  lifetime: service
  ready:
  - {kind: http, target: 'http://10.0.0.2:8000/health', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: http://10.0.0.2:8000
  metrics_url: http://10.0.0.2:8000/metrics
  named_metrics_urls: {}
- role: exporter
  worker: null
  node: 1
  name: otel-collector
  nodes: [1]
  argv: [python3, -I, -m, orchestrator.exporters, otel-collector, --port, '20069', --directory, <logs>/otel]
  log: service_otel-collector.out
  env: {}
  inherited_env: {}
  rank: 0
  gpus: []
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container: null
  preamble: []
  after: []
  lifetime: service
  ready: []
  critical: false
  timeout_s: null
  url: null
  metrics_url: null
  named_metrics_urls: {}
workers:
- role: prefill
  index: 0
  engine: vllm
  steps: [prefill-0, prefill-0-r1, prefill-0-r2, prefill-0-r3]
  gpus: 32
  instances: 4
  has_gateway: false
  restart: null
  flush_urls: []
  flush_body: {}
- role: decode
  index: 0
  engine: vllm
  steps: [decode-0, decode-0-r1, decode-0-r2, decode-0-r3]
  gpus: 32
  instances: 4
  has_gateway: false
  restart: null
  flush_urls: []
  flush_body: {}
serving:
  frontend: dynamo
  url: http://10.0.0.2:8000
  frontend_urls: ['http://10.0.0.2:8000']
  node: 1
  model_name: deepseek-ai/DeepSeek-V4-Pro
  deadline_s: 14400.0
  etcd_url: http://10.0.0.1:20000
  namespace: dynamo
  router_instances: null
  router_keeps_state: true
  conditional_prefill: false
  fatal_log_markers: true
  fatal_log_patterns: []
benchmark: {type: sa-bench, node: 1}
points:
- {isl: 1024, osl: 1024, concurrency: 512, name: c512, num_prompts: 5120, warmup_prompts: 1024, result_file: sa-bench_isl_1024_osl_1024/results_concurrency_512_gpus_64_ctx_32_gen_32.json}
- {isl: 1024, osl: 1024, concurrency: 1024, name: c1024, num_prompts: 10240, warmup_prompts: 2048, result_file: sa-bench_isl_1024_osl_1024/results_concurrency_1024_gpus_64_ctx_32_gen_32.json}
- {isl: 1024, osl: 1024, concurrency: 2048, name: c2048, num_prompts: 20480, warmup_prompts: 4096, result_file: sa-bench_isl_1024_osl_1024/results_concurrency_2048_gpus_64_ctx_32_gen_32.json}
files: {nats.conf: 'listen: "10.0.0.1:20002"

    authorization { token: $NATS_AUTH_TOKEN }

    jetstream { store_dir: "<scratch>/nats" }

    '}
policy:
  max_attempts: 3
  retry_backoff_s: 30.0
  restarts_in_allocation: 1
  priority: 0
  silence_s: 1800.0
  frozen_s: 20.0
  stall_s: 300.0
  point_deadline_s: null
  stop_grace_s: 1.0
  time_limit_margin_s: 60.0
  max_failed_share: 0.0
  min_score: null
  repeats: 1
  search: null
  reuse: true
  share_custom: false
  prefetch_weights: true
  compile_cache: true
  setup: job
  required_env: []
  waive: []
  ignored_inputs: []
rehearsal: false
labels: {precision: fp8, dynamo_version: 1.2.0.dev20260426, setup_script: vllm-container-deps.sh}
warnings: []
