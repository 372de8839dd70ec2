recipe: topologies/dsv4-gb300.yaml
variant: override_tp4
name: dsv4-gb300_tp4
nodes: 4
gpus_per_node: 4
sbatch:
- {nodes: '4', ntasks: '4', ntasks-per-node: '1', gpus-per-node: '4', segment: '4', exclusive: '', time: '04:00:00',
  mem: '0', cpus-per-task: '144'}
model: {source: 'hf:deepseek-ai/DeepSeek-V4-Pro', revision: null, weights: true}
images:
  model:
    reference: lmsysorg/sglang:nightly-dev-cu13-20260821-f825d729
    dynamo:
      kind: wheel
      value: 1.4.0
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
  node: 1
  name: prefill-0
  nodes: [1]
  argv: [python3, -m, dynamo.sglang, --model-path, deepseek-ai/DeepSeek-V4-Pro, --served-model-name, deepseek-ai/DeepSeek-V4-Pro,
    --host, 0.0.0.0, --disaggregation-mode, prefill, --enable-metrics, --dist-init-addr, '10.0.0.2:20003', --nnodes,
    '2', --disaggregation-bootstrap-port, '20025', --port, '20026', --nccl-port, '20027', --node-rank, '0', --request-plane,
    tcp, --dump-config-to, /logs/prefill-0-r0_config.json, --chunked-prefill-size, '32768', --cuda-graph-max-bs,
    '128', --disable-flashinfer-autotune, --disaggregation-transfer-backend, mooncake, --dp-size, '8', --enable-dp-attention,
    --enable-dp-lm-head, --enable-hierarchical-cache, --ep-size, '8', --hicache-io-backend, direct, --hicache-ratio,
    '1', --hicache-write-policy, write_back, --kv-events-config, '{"publisher":"zmq","topic":"kv-events","endpoint":"tcp://*:5557"}',
    --load-balance-method, total_tokens, --max-running-requests, '128', --mem-fraction-static, '0.9', --model-loader-extra-config,
    '{"enable_multithread_load":true,"num_threads":8}', --moe-a2a-backend, megamoe, --moe-dense-tp-size, '1', --speculative-algorithm,
    EAGLE, --speculative-eagle-topk, '1', --speculative-num-draft-tokens, '4', --speculative-num-steps, '3', --stream-interval,
    '60', --swa-full-tokens-ratio, '0.02', --tp-size, '8', --trust-remote-code, --watchdog-timeout, '86400']
  log: n02_prefill_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20029',
    OTEL_SERVICE_NAME: dynamo-prefill, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.4.0, DYNAMO_WHEEL_NAME: ai_dynamo-1.4.0-py3-none-any.whl,
    DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn', HEAD_NODE_IP: 10.0.0.2, SGLANG_PYSPY_DUMP_BEFORE_CRASH: '0',
    SGLANG_CUDA_COREDUMP_BEFORE_CRASH: '0', PIP_BREAK_SYSTEM_PACKAGES: '1', SGLANG_DEFAULT_THINKING: '1', SGLANG_DSV4_REASONING_EFFORT: high,
    SGLANG_JIT_DEEPGEMM_PRECOMPILE: '1', SGLANG_OPT_SWA_SPLIT_LEAF_ON_INSERT: '1', SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS: '1',
    SGLANG_OPT_USE_ONLINE_COMPRESS: '0', MC_FORCE_MNNVL: '1', NCCL_CUMEM_ENABLE: '1', NCCL_MNNVL_ENABLE: '1', NCCL_MNNVL_UUID_QUERY_TIMEOUT: '100000',
    NCCL_TIMEOUT: '100000', PYTHONUNBUFFERED: '1', SGLANG_DG_CACHE_DIR: /configs/deepgemm_cache, SGLANG_DISABLE_TP_MEMORY_INBALANCE_CHECK: '1',
    SGLANG_DISAGGREGATION_WAITING_TIMEOUT: '900', SGLANG_ENABLE_UNIFIED_RADIX_TREE: '1', SGLANG_JIT_DEEPGEMM_FAST_WARMUP: '1',
    SGLANG_LOG_FORWARD_ITERS: '1', SGLANG_LOG_MS: '1', SGLANG_MOONCAKE_CUSTOM_MEM_POOL: 'True', SGLANG_OPT_DEEPGEMM_MEGA_MOE_USE_FP4_ACTS: '1',
    SGLANG_OPT_DEEPGEMM_MEGA_MOE_USE_MXF4_KIND: '1', SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW: '1', SGLANG_REQUEST_STATE_WAIT_TIMEOUT: '60',
    SGLANG_DSV4_MHC_PREWARM: '1', SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK: '9216', SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2: '1',
    SGLANG_OPT_USE_DEEPGEMM_MEGA_MOE: '1', DYN_SYSTEM_PORT: '20028'}
  inherited_env: {}
  rank: 0
  gpus: [0, 1, 2, 3]
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', container-remap-root: '', whole: ''}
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
  url: http://10.0.0.2:20028
  metrics_url: http://10.0.0.2:20028/metrics
  named_metrics_urls: {}
- role: prefill
  worker: 0
  node: 2
  name: prefill-0-r1
  nodes: [2]
  argv: [python3, -m, dynamo.sglang, --model-path, deepseek-ai/DeepSeek-V4-Pro, --served-model-name, deepseek-ai/DeepSeek-V4-Pro,
    --host, 0.0.0.0, --disaggregation-mode, prefill, --enable-metrics, --dist-init-addr, '10.0.0.2:20003', --nnodes,
    '2', --disaggregation-bootstrap-port, '20025', --port, '20030', --nccl-port, '20031', --node-rank, '1', --request-plane,
    tcp, --dump-config-to, /logs/prefill-0-r1_config.json, --chunked-prefill-size, '32768', --cuda-graph-max-bs,
    '128', --disable-flashinfer-autotune, --disaggregation-transfer-backend, mooncake, --dp-size, '8', --enable-dp-attention,
    --enable-dp-lm-head, --enable-hierarchical-cache, --ep-size, '8', --hicache-io-backend, direct, --hicache-ratio,
    '1', --hicache-write-policy, write_back, --kv-events-config, '{"publisher":"zmq","topic":"kv-events","endpoint":"tcp://*:5557"}',
    --load-balance-method, total_tokens, --max-running-requests, '128', --mem-fraction-static, '0.9', --model-loader-extra-config,
    '{"enable_multithread_load":true,"num_threads":8}', --moe-a2a-backend, megamoe, --moe-dense-tp-size, '1', --speculative-algorithm,
    EAGLE, --speculative-eagle-topk, '1', --speculative-num-draft-tokens, '4', --speculative-num-steps, '3', --stream-interval,
    '60', --swa-full-tokens-ratio, '0.02', --tp-size, '8', --trust-remote-code, --watchdog-timeout, '86400']
  log: n03_prefill_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20029',
    OTEL_SERVICE_NAME: dynamo-prefill, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.4.0, DYNAMO_WHEEL_NAME: ai_dynamo-1.4.0-py3-none-any.whl,
    DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn', HEAD_NODE_IP: 10.0.0.2, SGLANG_PYSPY_DUMP_BEFORE_CRASH: '0',
    SGLANG_CUDA_COREDUMP_BEFORE_CRASH: '0', PIP_BREAK_SYSTEM_PACKAGES: '1', SGLANG_DEFAULT_THINKING: '1', SGLANG_DSV4_REASONING_EFFORT: high,
    SGLANG_JIT_DEEPGEMM_PRECOMPILE: '1', SGLANG_OPT_SWA_SPLIT_LEAF_ON_INSERT: '1', SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS: '1',
    SGLANG_OPT_USE_ONLINE_COMPRESS: '0', MC_FORCE_MNNVL: '1', NCCL_CUMEM_ENABLE: '1', NCCL_MNNVL_ENABLE: '1', NCCL_MNNVL_UUID_QUERY_TIMEOUT: '100000',
    NCCL_TIMEOUT: '100000', PYTHONUNBUFFERED: '1', SGLANG_DG_CACHE_DIR: /configs/deepgemm_cache, SGLANG_DISABLE_TP_MEMORY_INBALANCE_CHECK: '1',
    SGLANG_DISAGGREGATION_WAITING_TIMEOUT: '900', SGLANG_ENABLE_UNIFIED_RADIX_TREE: '1', SGLANG_JIT_DEEPGEMM_FAST_WARMUP: '1',
    SGLANG_LOG_FORWARD_ITERS: '1', SGLANG_LOG_MS: '1', SGLANG_MOONCAKE_CUSTOM_MEM_POOL: 'True', SGLANG_OPT_DEEPGEMM_MEGA_MOE_USE_FP4_ACTS: '1',
    SGLANG_OPT_DEEPGEMM_MEGA_MOE_USE_MXF4_KIND: '1', SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW: '1', SGLANG_REQUEST_STATE_WAIT_TIMEOUT: '60',
    SGLANG_DSV4_MHC_PREWARM: '1', SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK: '9216', SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2: '1',
    SGLANG_OPT_USE_DEEPGEMM_MEGA_MOE: '1', DYN_SYSTEM_PORT: '20032'}
  inherited_env: {}
  rank: 1
  gpus: [0, 1, 2, 3]
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', container-remap-root: '', whole: ''}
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
  url: null
  metrics_url: http://10.0.0.3:20032/metrics
  named_metrics_urls: {}
- role: decode
  worker: 0
  node: 3
  name: decode-0
  nodes: [3]
  argv: [python3, -m, dynamo.sglang, --model-path, deepseek-ai/DeepSeek-V4-Pro, --served-model-name, deepseek-ai/DeepSeek-V4-Pro,
    --host, 0.0.0.0, --disaggregation-mode, decode, --enable-metrics, --port, '20034', --nccl-port, '20035', --request-plane,
    tcp, --dump-config-to, /logs/decode-0-r0_config.json, --cuda-graph-max-bs, '128', --disable-flashinfer-autotune,
    --disaggregation-transfer-backend, mooncake, --dp-size, '1', --ep-size, '1', --kv-events-config, '{"publisher":"zmq","topic":"kv-events","endpoint":"tcp://*:5567"}',
    --load-balance-method, total_tokens, --max-running-requests, '128', --mem-fraction-static, '0.9', --model-loader-extra-config,
    '{"enable_multithread_load":true,"num_threads":8}', --moe-runner-backend, flashinfer_mxfp4, --speculative-algorithm,
    EAGLE, --speculative-eagle-topk, '1', --speculative-num-draft-tokens, '4', --speculative-num-steps, '3', --stream-interval,
    '60', --swa-full-tokens-ratio, '0.02', --tp-size, '4', --trust-remote-code, --watchdog-timeout, '86400']
  log: n04_decode_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20029',
    OTEL_SERVICE_NAME: dynamo-decode, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.4.0, DYNAMO_WHEEL_NAME: ai_dynamo-1.4.0-py3-none-any.whl,
    DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn', HEAD_NODE_IP: 10.0.0.2, SGLANG_PYSPY_DUMP_BEFORE_CRASH: '0',
    SGLANG_CUDA_COREDUMP_BEFORE_CRASH: '0', PIP_BREAK_SYSTEM_PACKAGES: '1', SGLANG_DEFAULT_THINKING: '1', SGLANG_DSV4_REASONING_EFFORT: high,
    SGLANG_JIT_DEEPGEMM_PRECOMPILE: '1', SGLANG_OPT_SWA_SPLIT_LEAF_ON_INSERT: '1', SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS: '1',
    SGLANG_OPT_USE_ONLINE_COMPRESS: '0', MC_FORCE_MNNVL: '1', NCCL_CUMEM_ENABLE: '1', NCCL_MNNVL_ENABLE: '1', NCCL_MNNVL_UUID_QUERY_TIMEOUT: '100000',
    NCCL_TIMEOUT: '100000', PYTHONUNBUFFERED: '1', SGLANG_DG_CACHE_DIR: /configs/deepgemm_cache, SGLANG_DISABLE_TP_MEMORY_INBALANCE_CHECK: '1',
    SGLANG_DISAGGREGATION_WAITING_TIMEOUT: '900', SGLANG_ENABLE_UNIFIED_RADIX_TREE: '1', SGLANG_JIT_DEEPGEMM_FAST_WARMUP: '1',
    SGLANG_LOG_FORWARD_ITERS: '1', SGLANG_LOG_MS: '1', SGLANG_MOONCAKE_CUSTOM_MEM_POOL: 'True', SGLANG_OPT_DEEPGEMM_MEGA_MOE_USE_FP4_ACTS: '1',
    SGLANG_OPT_DEEPGEMM_MEGA_MOE_USE_MXF4_KIND: '1', SGLANG_OPT_SWA_RELEASE_LEAF_LOCK_AFTER_WINDOW: '1', SGLANG_REQUEST_STATE_WAIT_TIMEOUT: '60',
    SGLANG_CLIP_MAX_NEW_TOKENS_ESTIMATION: '8', SGLANG_OPT_DEEPGEMM_MEGA_MOE: '1', SGLANG_DISABLE_DRAFT_EXTEND_CUDA_GRAPH: '1',
    SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK: '2048', DYN_SYSTEM_PORT: '20036'}
  inherited_env: {}
  rank: 0
  gpus: [0, 1, 2, 3]
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', container-remap-root: '', whole: ''}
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
  url: http://10.0.0.4:20036
  metrics_url: http://10.0.0.4:20036/metrics
  named_metrics_urls: {}
- role: frontend
  worker: null
  node: 2
  name: frontend-0
  nodes: [2]
  argv: [python3, -m, dynamo.frontend, --http-port, '20033', --router-mode, kv, --router-session-affinity-ttl-secs,
    '3600', --active-decode-blocks-threshold, None, --active-prefill-tokens-threshold, None, --active-prefill-tokens-threshold-frac,
    None]
  log: n03_frontend_0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20029',
    OTEL_SERVICE_NAME: dynamo-frontend, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.4.0, DYNAMO_WHEEL_NAME: ai_dynamo-1.4.0-py3-none-any.whl,
    PIP_BREAK_SYSTEM_PACKAGES: '1'}
  inherited_env: {}
  rank: 0
  gpus: []
  uneven_gpus: []
  tasks: 1
  mpi: pmix
  srun_options: {mem: '0', container-remap-root: '', whole: ''}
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
  - {kind: http, target: 'http://10.0.0.3:20033/health', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: http://10.0.0.3:20033
  metrics_url: http://10.0.0.3:20033/metrics
  named_metrics_urls: {}
- role: frontend
  worker: null
  node: 3
  name: frontend-1
  nodes: [3]
  argv: [python3, -m, dynamo.frontend, --http-port, '20037', --router-mode, kv, --router-session-affinity-ttl-secs,
    '3600', --active-decode-blocks-threshold, None, --active-prefill-tokens-threshold, None, --active-prefill-tokens-threshold-frac,
    None]
  log: n04_frontend_1.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20029',
    OTEL_SERVICE_NAME: dynamo-frontend, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYNAMO_VERSION: 1.4.0, DYNAMO_WHEEL_NAME: ai_dynamo-1.4.0-py3-none-any.whl,
    PIP_BREAK_SYSTEM_PACKAGES: '1'}
  inherited_env: {}
  rank: 0
  gpus: []
  uneven_gpus: []
  tasks: 1
  mpi: pmix
  srun_options: {mem: '0', container-remap-root: '', whole: ''}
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
  - {kind: http, target: 'http://10.0.0.4:20037/health', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: http://10.0.0.4:20037
  metrics_url: http://10.0.0.4:20037/metrics
  named_metrics_urls: {}
- role: nginx
  worker: null
  node: 1
  name: nginx
  nodes: [1]
  argv: [nginx, -e, stderr, -c, /logs/nginx.conf]
  log: n02_nginx.out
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
  - {kind: tcp, target: '10.0.0.2:8000', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: null
  metrics_url: null
  named_metrics_urls: {}
- role: exporter
  worker: null
  node: 1
  name: otel-collector
  nodes: [1]
  argv: [python3, -I, -m, orchestrator.exporters, otel-collector, --port, '20029', --directory, <logs>/otel]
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
- role: client
  worker: null
  node: 1
  name: benchmark
  nodes: [1]
  argv: [bash, -lc, bash /infmax-workspace/benchmarks/multi_node/agentic_srt.sh]
  log: benchmark.out
  env: {SRT_FRONTEND_HOST: 10.0.0.2, SRT_FRONTEND_PORT: '8000', SRTCTL_FRONTEND_TYPE: dynamo, SRT_GPUS_PER_NODE: '4',
    SRT_WORKER_NODES: 'n02,n03,n04', SLURMSERVE_URL: 'http://10.0.0.2:8000', SLURMSERVE_MODEL_NAME: deepseek-ai/DeepSeek-V4-Pro,
    SLURMSERVE_MODEL: deepseek-ai/DeepSeek-V4-Pro, SLURMSERVE_LOGS: /logs, SRT_PREFILL_IPS: 10.0.0.2, SRT_PREFILL_ENDPOINTS: '10.0.0.2:20028',
    SRT_DECODE_IPS: 10.0.0.4, SRT_DECODE_ENDPOINTS: '10.0.0.4:20036', AIPERF_SERVER_METRICS_URLS: 'http://10.0.0.2:20028/metrics,http://10.0.0.3:20032/metrics,http://10.0.0.4:20036/metrics',
    SRT_SERVICE_ETCD_NODES: n01, SRT_SERVICE_ETCD_IPS: 10.0.0.1, SRT_SERVICE_ETCD_NODE_COUNT: '1', SRT_SERVICE_ETCD_PORT: '20000',
    SRT_SERVICE_NATS_NODES: n01, SRT_SERVICE_NATS_IPS: 10.0.0.1, SRT_SERVICE_NATS_NODE_COUNT: '1', SRT_SERVICE_NATS_PORT: '20002',
    INFMAX_CONTAINER_WORKSPACE: /infmax-workspace, RESULT_DIR: /logs/agentic, PORT: '8000', IS_MULTINODE: 'true',
    AIPERF_HTTP_X_DYNAMO_SESSION_ID_FROM_CORRELATION_ID: 'true', AIPERF_USE_DYNAMO_CONV_AWARE_ROUTING: '0', AIPERF_REQUIRED_SERVER_METRIC_PREFIX: 'sglang:',
    AIPERF_DATASET_MMAP_CACHE_DIR: /aiperf_mmap_cache, HF_HUB_CACHE: /hf_hub_cache}
  inherited_env: {}
  rank: 0
  gpus: []
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', container-remap-root: '', whole: ''}
  container:
    image: model
    mounts:
    - {source: <logs>, target: /logs, read_only: false}
    workdir: null
    setup_script: null
    shared_as: ''
    is_prepared: false
  preamble: []
  after: []
  lifetime: task
  ready: []
  critical: true
  timeout_s: null
  url: null
  metrics_url: null
  named_metrics_urls: {}
workers:
- role: prefill
  index: 0
  engine: sglang
  steps: [prefill-0, prefill-0-r1]
  gpus: 8
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: null
  flush_body: {}
- role: decode
  index: 0
  engine: sglang
  steps: [decode-0]
  gpus: 4
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: []
  flush_body: {}
serving:
  frontend: dynamo
  url: http://10.0.0.2:8000
  frontend_urls: ['http://10.0.0.3:20033', 'http://10.0.0.4:20037']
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
benchmark: {type: custom, node: 1}
points: []
files: {nats.conf: 'listen: "10.0.0.1:20002"

    authorization { token: $NATS_AUTH_TOKEN }

    jetstream { store_dir: "<scratch>/nats" }

    max_payload: 33554432

    max_pending: 67108864

    ', nginx.conf: "daemon off;\n# Run by root, nginx would hand its workers to `nobody`, who cannot enter the job's\
    \ private folder.\nuser root;\nworker_processes auto;\npid \"/scratch/nginx.pid\";\nerror_log stderr warn;\n\
    \nevents {\n    worker_connections 65535;\n    multi_accept on;\n}\n\nhttp {\n    access_log off;\n    client_max_body_size\
    \ 45m;\n    client_body_buffer_size 1m;\n    keepalive_timeout 600s;\n    client_body_temp_path \"/scratch/nginx-client_body\"\
    ;\n    proxy_temp_path \"/scratch/nginx-proxy\";\n    fastcgi_temp_path \"/scratch/nginx-fastcgi\";\n    uwsgi_temp_path\
    \ \"/scratch/nginx-uwsgi\";\n    scgi_temp_path \"/scratch/nginx-scgi\";\n\n    map $http_x_dynamo_session_id\
    \ $session_key {\n        \"\" $request_id;\n        default $http_x_dynamo_session_id;\n    }\n\n    upstream\
    \ frontends {\n        hash $session_key consistent;\n        server 10.0.0.3:20033 max_fails=0;\n        server\
    \ 10.0.0.4:20037 max_fails=0;\n        keepalive 512;\n        keepalive_timeout 600s;\n    }\n\n    server\
    \ {\n        listen 8000 backlog=65535;\n        location / {\n            proxy_pass http://frontends;\n  \
    \          proxy_http_version 1.1;\n            proxy_set_header Connection \"\";\n            proxy_buffering\
    \ off;\n            proxy_request_buffering on;\n            proxy_read_timeout 24h;\n            proxy_send_timeout\
    \ 24h;\n        }\n    }\n}\n"}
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
labels: {precision: fp4, dynamo_version: 1.4.0}
warnings: []
