recipe: topologies/glm5-b200.yaml
variant: zip_override_1k1k_latency[0]
name: glm5-b200_1k1k_latency_0
nodes: 9
gpus_per_node: 8
sbatch:
- {nodes: '9', ntasks: '9', ntasks-per-node: '1', gpus-per-node: '8', exclusive: '', time: '04:00:00', mem: '0'}
model: {source: 'hf:zai-org/GLM-5-FP8', revision: null, weights: true}
images:
  model:
    reference: lmsysorg/sglang:v0.5.11-cu130
    dynamo:
      kind: pypi
      value: 1.1.0
      git: null
      patches: []
    baked_script: null
    router_plugin: null
  nginx: {reference: 'nginx:1.27.4', dynamo: null, baked_script: null, router_plugin: null}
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
  node: 0
  name: prefill-0
  nodes: [0]
  argv: [python3, -m, dynamo.sglang, --model-path, zai-org/GLM-5-FP8, --served-model-name, GLM-5-FP8, --host, 0.0.0.0,
    --disaggregation-mode, prefill, --disaggregation-bootstrap-port, '20003', --port, '20004', --nccl-port, '20259',
    --request-plane, tcp, --dump-config-to, /logs/prefill-0-r0_config.json, --chunked-prefill-size, '65536', --context-length,
    '9600', --cuda-graph-max-bs, '256', --data-parallel-size, '8', --disable-radix-cache, --disaggregation-transfer-backend,
    nixl, --enable-dp-attention, --enable-dp-lm-head, --enable-flashinfer-allreduce-fusion, --expert-parallel-size,
    '1', --kv-cache-dtype, fp8_e4m3, --load-balance-method, total_tokens, --max-prefill-tokens, '8192', --max-running-requests,
    '256', --mem-fraction-static, '0.7', --model-loader-extra-config, '{"enable_multithread_load": true}', --moe-runner-backend,
    flashinfer_trtllm, --nsa-decode-backend, trtllm, --nsa-prefill-backend, trtllm, --quantization, fp8, --stream-interval,
    '30', --tensor-parallel-size, '8', --trust-remote-code, --weight-loader-prefetch-checkpoints]
  log: n01_prefill_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-prefill, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: nats, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn',
    HEAD_NODE_IP: 10.0.0.1, SGLANG_PYSPY_DUMP_BEFORE_CRASH: '0', SGLANG_CUDA_COREDUMP_BEFORE_CRASH: '0', NCCL_CUMEM_ENABLE: '1',
    PYTHONUNBUFFERED: '1', SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: '100000', SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE: '100000',
    SGLANG_DISAGGREGATION_WAITING_TIMEOUT: '100000', SGLANG_MOONCAKE_CUSTOM_MEM_POOL: 'True', SGLANG_USE_MESSAGE_QUEUE_BROADCASTER: '0',
    TORCH_DISTRIBUTED_DEFAULT_TIMEOUT: '1800', DYN_SYSTEM_PORT: '20260'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.1:20260
  metrics_url: http://10.0.0.1:20260/metrics
  named_metrics_urls: {}
- role: decode
  worker: 0
  node: 1
  name: decode-0
  nodes: [1]
  argv: [python3, -m, dynamo.sglang, --model-path, zai-org/GLM-5-FP8, --served-model-name, GLM-5-FP8, --host, 0.0.0.0,
    --disaggregation-mode, decode, --port, '20262', --nccl-port, '20263', --request-plane, tcp, --dump-config-to,
    /logs/decode-0-r0_config.json, --context-length, '9600', --cuda-graph-max-bs, '64', --data-parallel-size, '1',
    --disable-radix-cache, --disaggregation-transfer-backend, nixl, --enable-flashinfer-allreduce-fusion, --expert-parallel-size,
    '1', --kv-cache-dtype, fp8_e4m3, --max-running-requests, '64', --mem-fraction-static, '0.8', --model-loader-extra-config,
    '{"enable_multithread_load": true}', --moe-runner-backend, flashinfer_trtllm, --nsa-decode-backend, trtllm,
    --nsa-prefill-backend, trtllm, --quantization, fp8, --stream-interval, '30', --tensor-parallel-size, '8', --trust-remote-code,
    --weight-loader-prefetch-checkpoints]
  log: n02_decode_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-decode, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: nats, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn',
    HEAD_NODE_IP: 10.0.0.1, SGLANG_PYSPY_DUMP_BEFORE_CRASH: '0', SGLANG_CUDA_COREDUMP_BEFORE_CRASH: '0', NCCL_CUMEM_ENABLE: '1',
    PYTHONUNBUFFERED: '1', SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: '100000', SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE: '100000',
    SGLANG_DISAGGREGATION_WAITING_TIMEOUT: '100000', SGLANG_MOONCAKE_CUSTOM_MEM_POOL: 'True', SGLANG_USE_MESSAGE_QUEUE_BROADCASTER: '0',
    TORCH_DISTRIBUTED_DEFAULT_TIMEOUT: '1800', DYN_SYSTEM_PORT: '20264'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.2:20264
  metrics_url: http://10.0.0.2:20264/metrics
  named_metrics_urls: {}
- role: decode
  worker: 1
  node: 2
  name: decode-1
  nodes: [2]
  argv: [python3, -m, dynamo.sglang, --model-path, zai-org/GLM-5-FP8, --served-model-name, GLM-5-FP8, --host, 0.0.0.0,
    --disaggregation-mode, decode, --port, '20266', --nccl-port, '20267', --request-plane, tcp, --dump-config-to,
    /logs/decode-1-r0_config.json, --context-length, '9600', --cuda-graph-max-bs, '64', --data-parallel-size, '1',
    --disable-radix-cache, --disaggregation-transfer-backend, nixl, --enable-flashinfer-allreduce-fusion, --expert-parallel-size,
    '1', --kv-cache-dtype, fp8_e4m3, --max-running-requests, '64', --mem-fraction-static, '0.8', --model-loader-extra-config,
    '{"enable_multithread_load": true}', --moe-runner-backend, flashinfer_trtllm, --nsa-decode-backend, trtllm,
    --nsa-prefill-backend, trtllm, --quantization, fp8, --stream-interval, '30', --tensor-parallel-size, '8', --trust-remote-code,
    --weight-loader-prefetch-checkpoints]
  log: n03_decode_w1.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-decode, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: nats, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn',
    HEAD_NODE_IP: 10.0.0.1, SGLANG_PYSPY_DUMP_BEFORE_CRASH: '0', SGLANG_CUDA_COREDUMP_BEFORE_CRASH: '0', NCCL_CUMEM_ENABLE: '1',
    PYTHONUNBUFFERED: '1', SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: '100000', SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE: '100000',
    SGLANG_DISAGGREGATION_WAITING_TIMEOUT: '100000', SGLANG_MOONCAKE_CUSTOM_MEM_POOL: 'True', SGLANG_USE_MESSAGE_QUEUE_BROADCASTER: '0',
    TORCH_DISTRIBUTED_DEFAULT_TIMEOUT: '1800', DYN_SYSTEM_PORT: '20268'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.3:20268
  metrics_url: http://10.0.0.3:20268/metrics
  named_metrics_urls: {}
- role: decode
  worker: 2
  node: 3
  name: decode-2
  nodes: [3]
  argv: [python3, -m, dynamo.sglang, --model-path, zai-org/GLM-5-FP8, --served-model-name, GLM-5-FP8, --host, 0.0.0.0,
    --disaggregation-mode, decode, --port, '20270', --nccl-port, '20271', --request-plane, tcp, --dump-config-to,
    /logs/decode-2-r0_config.json, --context-length, '9600', --cuda-graph-max-bs, '64', --data-parallel-size, '1',
    --disable-radix-cache, --disaggregation-transfer-backend, nixl, --enable-flashinfer-allreduce-fusion, --expert-parallel-size,
    '1', --kv-cache-dtype, fp8_e4m3, --max-running-requests, '64', --mem-fraction-static, '0.8', --model-loader-extra-config,
    '{"enable_multithread_load": true}', --moe-runner-backend, flashinfer_trtllm, --nsa-decode-backend, trtllm,
    --nsa-prefill-backend, trtllm, --quantization, fp8, --stream-interval, '30', --tensor-parallel-size, '8', --trust-remote-code,
    --weight-loader-prefetch-checkpoints]
  log: n04_decode_w2.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-decode, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: nats, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn',
    HEAD_NODE_IP: 10.0.0.1, SGLANG_PYSPY_DUMP_BEFORE_CRASH: '0', SGLANG_CUDA_COREDUMP_BEFORE_CRASH: '0', NCCL_CUMEM_ENABLE: '1',
    PYTHONUNBUFFERED: '1', SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: '100000', SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE: '100000',
    SGLANG_DISAGGREGATION_WAITING_TIMEOUT: '100000', SGLANG_MOONCAKE_CUSTOM_MEM_POOL: 'True', SGLANG_USE_MESSAGE_QUEUE_BROADCASTER: '0',
    TORCH_DISTRIBUTED_DEFAULT_TIMEOUT: '1800', DYN_SYSTEM_PORT: '20272'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.4:20272
  metrics_url: http://10.0.0.4:20272/metrics
  named_metrics_urls: {}
- role: decode
  worker: 3
  node: 4
  name: decode-3
  nodes: [4]
  argv: [python3, -m, dynamo.sglang, --model-path, zai-org/GLM-5-FP8, --served-model-name, GLM-5-FP8, --host, 0.0.0.0,
    --disaggregation-mode, decode, --port, '20274', --nccl-port, '20275', --request-plane, tcp, --dump-config-to,
    /logs/decode-3-r0_config.json, --context-length, '9600', --cuda-graph-max-bs, '64', --data-parallel-size, '1',
    --disable-radix-cache, --disaggregation-transfer-backend, nixl, --enable-flashinfer-allreduce-fusion, --expert-parallel-size,
    '1', --kv-cache-dtype, fp8_e4m3, --max-running-requests, '64', --mem-fraction-static, '0.8', --model-loader-extra-config,
    '{"enable_multithread_load": true}', --moe-runner-backend, flashinfer_trtllm, --nsa-decode-backend, trtllm,
    --nsa-prefill-backend, trtllm, --quantization, fp8, --stream-interval, '30', --tensor-parallel-size, '8', --trust-remote-code,
    --weight-loader-prefetch-checkpoints]
  log: n05_decode_w3.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-decode, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: nats, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn',
    HEAD_NODE_IP: 10.0.0.1, SGLANG_PYSPY_DUMP_BEFORE_CRASH: '0', SGLANG_CUDA_COREDUMP_BEFORE_CRASH: '0', NCCL_CUMEM_ENABLE: '1',
    PYTHONUNBUFFERED: '1', SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: '100000', SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE: '100000',
    SGLANG_DISAGGREGATION_WAITING_TIMEOUT: '100000', SGLANG_MOONCAKE_CUSTOM_MEM_POOL: 'True', SGLANG_USE_MESSAGE_QUEUE_BROADCASTER: '0',
    TORCH_DISTRIBUTED_DEFAULT_TIMEOUT: '1800', DYN_SYSTEM_PORT: '20276'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.5:20276
  metrics_url: http://10.0.0.5:20276/metrics
  named_metrics_urls: {}
- role: decode
  worker: 4
  node: 5
  name: decode-4
  nodes: [5]
  argv: [python3, -m, dynamo.sglang, --model-path, zai-org/GLM-5-FP8, --served-model-name, GLM-5-FP8, --host, 0.0.0.0,
    --disaggregation-mode, decode, --port, '20278', --nccl-port, '20279', --request-plane, tcp, --dump-config-to,
    /logs/decode-4-r0_config.json, --context-length, '9600', --cuda-graph-max-bs, '64', --data-parallel-size, '1',
    --disable-radix-cache, --disaggregation-transfer-backend, nixl, --enable-flashinfer-allreduce-fusion, --expert-parallel-size,
    '1', --kv-cache-dtype, fp8_e4m3, --max-running-requests, '64', --mem-fraction-static, '0.8', --model-loader-extra-config,
    '{"enable_multithread_load": true}', --moe-runner-backend, flashinfer_trtllm, --nsa-decode-backend, trtllm,
    --nsa-prefill-backend, trtllm, --quantization, fp8, --stream-interval, '30', --tensor-parallel-size, '8', --trust-remote-code,
    --weight-loader-prefetch-checkpoints]
  log: n06_decode_w4.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-decode, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: nats, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn',
    HEAD_NODE_IP: 10.0.0.1, SGLANG_PYSPY_DUMP_BEFORE_CRASH: '0', SGLANG_CUDA_COREDUMP_BEFORE_CRASH: '0', NCCL_CUMEM_ENABLE: '1',
    PYTHONUNBUFFERED: '1', SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: '100000', SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE: '100000',
    SGLANG_DISAGGREGATION_WAITING_TIMEOUT: '100000', SGLANG_MOONCAKE_CUSTOM_MEM_POOL: 'True', SGLANG_USE_MESSAGE_QUEUE_BROADCASTER: '0',
    TORCH_DISTRIBUTED_DEFAULT_TIMEOUT: '1800', DYN_SYSTEM_PORT: '20280'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.6:20280
  metrics_url: http://10.0.0.6:20280/metrics
  named_metrics_urls: {}
- role: decode
  worker: 5
  node: 6
  name: decode-5
  nodes: [6]
  argv: [python3, -m, dynamo.sglang, --model-path, zai-org/GLM-5-FP8, --served-model-name, GLM-5-FP8, --host, 0.0.0.0,
    --disaggregation-mode, decode, --port, '20282', --nccl-port, '20283', --request-plane, tcp, --dump-config-to,
    /logs/decode-5-r0_config.json, --context-length, '9600', --cuda-graph-max-bs, '64', --data-parallel-size, '1',
    --disable-radix-cache, --disaggregation-transfer-backend, nixl, --enable-flashinfer-allreduce-fusion, --expert-parallel-size,
    '1', --kv-cache-dtype, fp8_e4m3, --max-running-requests, '64', --mem-fraction-static, '0.8', --model-loader-extra-config,
    '{"enable_multithread_load": true}', --moe-runner-backend, flashinfer_trtllm, --nsa-decode-backend, trtllm,
    --nsa-prefill-backend, trtllm, --quantization, fp8, --stream-interval, '30', --tensor-parallel-size, '8', --trust-remote-code,
    --weight-loader-prefetch-checkpoints]
  log: n07_decode_w5.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-decode, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: nats, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn',
    HEAD_NODE_IP: 10.0.0.1, SGLANG_PYSPY_DUMP_BEFORE_CRASH: '0', SGLANG_CUDA_COREDUMP_BEFORE_CRASH: '0', NCCL_CUMEM_ENABLE: '1',
    PYTHONUNBUFFERED: '1', SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: '100000', SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE: '100000',
    SGLANG_DISAGGREGATION_WAITING_TIMEOUT: '100000', SGLANG_MOONCAKE_CUSTOM_MEM_POOL: 'True', SGLANG_USE_MESSAGE_QUEUE_BROADCASTER: '0',
    TORCH_DISTRIBUTED_DEFAULT_TIMEOUT: '1800', DYN_SYSTEM_PORT: '20284'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.7:20284
  metrics_url: http://10.0.0.7:20284/metrics
  named_metrics_urls: {}
- role: decode
  worker: 6
  node: 7
  name: decode-6
  nodes: [7]
  argv: [python3, -m, dynamo.sglang, --model-path, zai-org/GLM-5-FP8, --served-model-name, GLM-5-FP8, --host, 0.0.0.0,
    --disaggregation-mode, decode, --port, '20286', --nccl-port, '20287', --request-plane, tcp, --dump-config-to,
    /logs/decode-6-r0_config.json, --context-length, '9600', --cuda-graph-max-bs, '64', --data-parallel-size, '1',
    --disable-radix-cache, --disaggregation-transfer-backend, nixl, --enable-flashinfer-allreduce-fusion, --expert-parallel-size,
    '1', --kv-cache-dtype, fp8_e4m3, --max-running-requests, '64', --mem-fraction-static, '0.8', --model-loader-extra-config,
    '{"enable_multithread_load": true}', --moe-runner-backend, flashinfer_trtllm, --nsa-decode-backend, trtllm,
    --nsa-prefill-backend, trtllm, --quantization, fp8, --stream-interval, '30', --tensor-parallel-size, '8', --trust-remote-code,
    --weight-loader-prefetch-checkpoints]
  log: n08_decode_w6.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-decode, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: nats, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn',
    HEAD_NODE_IP: 10.0.0.1, SGLANG_PYSPY_DUMP_BEFORE_CRASH: '0', SGLANG_CUDA_COREDUMP_BEFORE_CRASH: '0', NCCL_CUMEM_ENABLE: '1',
    PYTHONUNBUFFERED: '1', SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: '100000', SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE: '100000',
    SGLANG_DISAGGREGATION_WAITING_TIMEOUT: '100000', SGLANG_MOONCAKE_CUSTOM_MEM_POOL: 'True', SGLANG_USE_MESSAGE_QUEUE_BROADCASTER: '0',
    TORCH_DISTRIBUTED_DEFAULT_TIMEOUT: '1800', DYN_SYSTEM_PORT: '20288'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.8:20288
  metrics_url: http://10.0.0.8:20288/metrics
  named_metrics_urls: {}
- role: decode
  worker: 7
  node: 8
  name: decode-7
  nodes: [8]
  argv: [python3, -m, dynamo.sglang, --model-path, zai-org/GLM-5-FP8, --served-model-name, GLM-5-FP8, --host, 0.0.0.0,
    --disaggregation-mode, decode, --port, '20290', --nccl-port, '20291', --request-plane, tcp, --dump-config-to,
    /logs/decode-7-r0_config.json, --context-length, '9600', --cuda-graph-max-bs, '64', --data-parallel-size, '1',
    --disable-radix-cache, --disaggregation-transfer-backend, nixl, --enable-flashinfer-allreduce-fusion, --expert-parallel-size,
    '1', --kv-cache-dtype, fp8_e4m3, --max-running-requests, '64', --mem-fraction-static, '0.8', --model-loader-extra-config,
    '{"enable_multithread_load": true}', --moe-runner-backend, flashinfer_trtllm, --nsa-decode-backend, trtllm,
    --nsa-prefill-backend, trtllm, --quantization, fp8, --stream-interval, '30', --tensor-parallel-size, '8', --trust-remote-code,
    --weight-loader-prefetch-checkpoints]
  log: n09_decode_w7.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-decode, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: nats, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn',
    HEAD_NODE_IP: 10.0.0.1, SGLANG_PYSPY_DUMP_BEFORE_CRASH: '0', SGLANG_CUDA_COREDUMP_BEFORE_CRASH: '0', NCCL_CUMEM_ENABLE: '1',
    PYTHONUNBUFFERED: '1', SGLANG_DISAGGREGATION_BOOTSTRAP_TIMEOUT: '100000', SGLANG_DISAGGREGATION_HEARTBEAT_MAX_FAILURE: '100000',
    SGLANG_DISAGGREGATION_WAITING_TIMEOUT: '100000', SGLANG_MOONCAKE_CUSTOM_MEM_POOL: 'True', SGLANG_USE_MESSAGE_QUEUE_BROADCASTER: '0',
    TORCH_DISTRIBUTED_DEFAULT_TIMEOUT: '1800', DYN_SYSTEM_PORT: '20292'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.9:20292
  metrics_url: http://10.0.0.9:20292/metrics
  named_metrics_urls: {}
- role: frontend
  worker: null
  node: 1
  name: frontend-0
  nodes: [1]
  argv: [python3, -m, dynamo.frontend, --http-port, '20265']
  log: n02_frontend_0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-frontend, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready:
  - {kind: http, target: 'http://10.0.0.2:20265/health', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: http://10.0.0.2:20265
  metrics_url: http://10.0.0.2:20265/metrics
  named_metrics_urls: {}
- role: frontend
  worker: null
  node: 2
  name: frontend-1
  nodes: [2]
  argv: [python3, -m, dynamo.frontend, --http-port, '20269']
  log: n03_frontend_1.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-frontend, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready:
  - {kind: http, target: 'http://10.0.0.3:20269/health', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: http://10.0.0.3:20269
  metrics_url: http://10.0.0.3:20269/metrics
  named_metrics_urls: {}
- role: frontend
  worker: null
  node: 3
  name: frontend-2
  nodes: [3]
  argv: [python3, -m, dynamo.frontend, --http-port, '20273']
  log: n04_frontend_2.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-frontend, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready:
  - {kind: http, target: 'http://10.0.0.4:20273/health', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: http://10.0.0.4:20273
  metrics_url: http://10.0.0.4:20273/metrics
  named_metrics_urls: {}
- role: frontend
  worker: null
  node: 4
  name: frontend-3
  nodes: [4]
  argv: [python3, -m, dynamo.frontend, --http-port, '20277']
  log: n05_frontend_3.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-frontend, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready:
  - {kind: http, target: 'http://10.0.0.5:20277/health', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: http://10.0.0.5:20277
  metrics_url: http://10.0.0.5:20277/metrics
  named_metrics_urls: {}
- role: frontend
  worker: null
  node: 5
  name: frontend-4
  nodes: [5]
  argv: [python3, -m, dynamo.frontend, --http-port, '20281']
  log: n06_frontend_4.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-frontend, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready:
  - {kind: http, target: 'http://10.0.0.6:20281/health', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: http://10.0.0.6:20281
  metrics_url: http://10.0.0.6:20281/metrics
  named_metrics_urls: {}
- role: frontend
  worker: null
  node: 6
  name: frontend-5
  nodes: [6]
  argv: [python3, -m, dynamo.frontend, --http-port, '20285']
  log: n07_frontend_5.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-frontend, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready:
  - {kind: http, target: 'http://10.0.0.7:20285/health', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: http://10.0.0.7:20285
  metrics_url: http://10.0.0.7:20285/metrics
  named_metrics_urls: {}
- role: frontend
  worker: null
  node: 7
  name: frontend-6
  nodes: [7]
  argv: [python3, -m, dynamo.frontend, --http-port, '20289']
  log: n08_frontend_6.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-frontend, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready:
  - {kind: http, target: 'http://10.0.0.8:20289/health', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: http://10.0.0.8:20289
  metrics_url: http://10.0.0.8:20289/metrics
  named_metrics_urls: {}
- role: frontend
  worker: null
  node: 8
  name: frontend-7
  nodes: [8]
  argv: [python3, -m, dynamo.frontend, --http-port, '20293']
  log: n09_frontend_7.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.1:20261',
    OTEL_SERVICE_NAME: dynamo-frontend, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1'}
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
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready:
  - {kind: http, target: 'http://10.0.0.9:20293/health', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: http://10.0.0.9:20293
  metrics_url: http://10.0.0.9:20293/metrics
  named_metrics_urls: {}
- role: nginx
  worker: null
  node: 0
  name: nginx
  nodes: [0]
  argv: [nginx, -e, stderr, -c, /logs/nginx.conf]
  log: n01_nginx.out
  env: {}
  inherited_env: {}
  rank: 0
  gpus: []
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container:
    image: nginx
    mounts:
    - {source: <logs>, target: /logs, read_only: false}
    - {source: <scratch>, target: /scratch, read_only: false}
    workdir: null
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: [ulimit -n $(ulimit -Hn)]
  after: []
  lifetime: service
  ready:
  - {kind: tcp, target: '10.0.0.1:8000', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: null
  metrics_url: null
  named_metrics_urls: {}
- role: exporter
  worker: null
  node: 0
  name: otel-collector
  nodes: [0]
  argv: [python3, -I, -m, orchestrator.exporters, otel-collector, --port, '20261', --directory, <logs>/otel]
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
  engine: sglang
  steps: [prefill-0]
  gpus: 8
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: []
  flush_body: {}
- role: decode
  index: 0
  engine: sglang
  steps: [decode-0]
  gpus: 8
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: []
  flush_body: {}
- role: decode
  index: 1
  engine: sglang
  steps: [decode-1]
  gpus: 8
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: []
  flush_body: {}
- role: decode
  index: 2
  engine: sglang
  steps: [decode-2]
  gpus: 8
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: []
  flush_body: {}
- role: decode
  index: 3
  engine: sglang
  steps: [decode-3]
  gpus: 8
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: []
  flush_body: {}
- role: decode
  index: 4
  engine: sglang
  steps: [decode-4]
  gpus: 8
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: []
  flush_body: {}
- role: decode
  index: 5
  engine: sglang
  steps: [decode-5]
  gpus: 8
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: []
  flush_body: {}
- role: decode
  index: 6
  engine: sglang
  steps: [decode-6]
  gpus: 8
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: []
  flush_body: {}
- role: decode
  index: 7
  engine: sglang
  steps: [decode-7]
  gpus: 8
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: []
  flush_body: {}
serving:
  frontend: dynamo
  url: http://10.0.0.1:8000
  frontend_urls: ['http://10.0.0.2:20265', 'http://10.0.0.3:20269', 'http://10.0.0.4:20273', 'http://10.0.0.5:20277',
    'http://10.0.0.6:20281', 'http://10.0.0.7:20285', 'http://10.0.0.8:20289', 'http://10.0.0.9:20293']
  node: 0
  model_name: GLM-5-FP8
  deadline_s: 3600.0
  etcd_url: http://10.0.0.1:20000
  namespace: dynamo
  router_instances: null
  router_keeps_state: true
  conditional_prefill: false
  fatal_log_markers: true
  fatal_log_patterns: []
benchmark: {type: sa-bench, node: 0}
points:
- {isl: 1024, osl: 1024, concurrency: 512, name: c512, num_prompts: 5120, warmup_prompts: 1024, result_file: sa-bench_isl_1024_osl_1024/results_concurrency_512_gpus_72_ctx_8_gen_64.json}
- {isl: 1024, osl: 1024, concurrency: 256, name: c256, num_prompts: 2560, warmup_prompts: 512, result_file: sa-bench_isl_1024_osl_1024/results_concurrency_256_gpus_72_ctx_8_gen_64.json}
- {isl: 1024, osl: 1024, concurrency: 128, name: c128, num_prompts: 1280, warmup_prompts: 256, result_file: sa-bench_isl_1024_osl_1024/results_concurrency_128_gpus_72_ctx_8_gen_64.json}
- {isl: 1024, osl: 1024, concurrency: 64, name: c64, num_prompts: 640, warmup_prompts: 128, result_file: sa-bench_isl_1024_osl_1024/results_concurrency_64_gpus_72_ctx_8_gen_64.json}
- {isl: 1024, osl: 1024, concurrency: 32, name: c32, num_prompts: 320, warmup_prompts: 64, result_file: sa-bench_isl_1024_osl_1024/results_concurrency_32_gpus_72_ctx_8_gen_64.json}
files: {nats.conf: 'listen: "10.0.0.1:20002"

    authorization { token: $NATS_AUTH_TOKEN }

    jetstream { store_dir: "<scratch>/nats" }

    ', nginx.conf: "daemon off;\n# Run by root, nginx would hand its workers to `nobody`, who cannot enter the job's\
    \ private folder.\nuser root;\nworker_processes auto;\npid \"/scratch/nginx.pid\";\nerror_log stderr warn;\n\
    \nevents {\n    worker_connections 65535;\n    multi_accept on;\n}\n\nhttp {\n    access_log off;\n    client_max_body_size\
    \ 45m;\n    client_body_buffer_size 1m;\n    keepalive_timeout 600s;\n    client_body_temp_path \"/scratch/nginx-client_body\"\
    ;\n    proxy_temp_path \"/scratch/nginx-proxy\";\n    fastcgi_temp_path \"/scratch/nginx-fastcgi\";\n    uwsgi_temp_path\
    \ \"/scratch/nginx-uwsgi\";\n    scgi_temp_path \"/scratch/nginx-scgi\";\n\n\n    upstream frontends {\n   \
    \     server 10.0.0.2:20265 max_fails=0;\n        server 10.0.0.3:20269 max_fails=0;\n        server 10.0.0.4:20273\
    \ max_fails=0;\n        server 10.0.0.5:20277 max_fails=0;\n        server 10.0.0.6:20281 max_fails=0;\n   \
    \     server 10.0.0.7:20285 max_fails=0;\n        server 10.0.0.8:20289 max_fails=0;\n        server 10.0.0.9:20293\
    \ max_fails=0;\n        keepalive 512;\n        keepalive_timeout 600s;\n    }\n\n    server {\n        listen\
    \ 8000 backlog=65535;\n        location / {\n            proxy_pass http://frontends;\n            proxy_http_version\
    \ 1.1;\n            proxy_set_header Connection \"\";\n            proxy_buffering off;\n            proxy_request_buffering\
    \ on;\n            proxy_read_timeout 24h;\n            proxy_send_timeout 24h;\n        }\n    }\n}\n"}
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
labels: {precision: fp8, dynamo_version: 1.1.0}
warnings: []
