recipe: topologies/dsv4-b300.yaml
variant: zip_override_dep[0]
name: dsv4-b300-dep4
nodes: 2
gpus_per_node: 4
sbatch:
- {nodes: '2', ntasks: '2', ntasks-per-node: '1', gpus-per-node: '4', exclusive: '', time: '8:00:00', mem: '0',
  cpus-per-task: '144'}
model: {source: 'hf:deepseek-ai/DeepSeek-V4-Pro-0813', revision: null, weights: true}
images:
  model:
    reference: lmsysorg/sglang:nightly-dev-cu13-20260816-4a6dc267
    dynamo:
      kind: rev
      value: 7a4e47ead90ec6b479e397996f6479ce7d251510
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
- role: agg
  worker: 0
  node: 1
  name: agg-0
  nodes: [1]
  argv: [python3, -m, dynamo.sglang, --model-path, deepseek-ai/DeepSeek-V4-Pro-0813, --served-model-name, deepseek-ai/DeepSeek-V4-Pro-0813,
    --host, 0.0.0.0, --enable-metrics, --port, '20003', --nccl-port, '20254', --kv-events-config, '{"publisher":
      "zmq", "topic": "kv-events", "endpoint": "tcp://*:20255"}', --request-plane, tcp, --dump-config-to, /logs/agg-0-r0_config.json,
    --chunked-prefill-size, '32768', --cuda-graph-max-bs, '32', --dp-size, '4', --enable-cache-report, --enable-dp-attention,
    --enable-dp-lm-head, --enable-hierarchical-cache, --enable-prefill-delayer, --ep-size, '4', --hicache-io-backend,
    direct, --hicache-mem-layout, page_first_direct, --hicache-ratio, '75', --hicache-write-policy, write_back,
    --incremental-streaming-output, --load-balance-method, total_tokens, --max-prefill-tokens, '8192', --max-running-requests,
    '128', --mem-fraction-static, '0.94', --moe-a2a-backend, megamoe, --moe-dense-tp-size, '1', --prefill-delayer-max-delay-passes,
    '30', --speculative-algorithm, DSPARK, --speculative-dspark-block-size, '6', --speculative-eagle-topk, '1',
    --speculative-num-draft-tokens, '7', --speculative-num-steps, '1', --stream-interval, '20', --swa-full-tokens-ratio,
    '0.02', --tp-size, '4', --trust-remote-code, --watchdog-timeout, '1800', --weight-loader-drop-cache-after-load]
  log: n02_agg_w0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20260',
    OTEL_SERVICE_NAME: dynamo-agg, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn',
    HEAD_NODE_IP: 10.0.0.2, SGLANG_PYSPY_DUMP_BEFORE_CRASH: '0', SGLANG_CUDA_COREDUMP_BEFORE_CRASH: '0', PIP_BREAK_SYSTEM_PACKAGES: '1',
    SGLANG_DEFAULT_THINKING: '1', SGLANG_DSV4_REASONING_EFFORT: high, SGLANG_ENABLE_UNIFIED_RADIX_TREE: '1', SGLANG_OPT_DEEPGEMM_MEGA_MOE_NUM_MAX_TOKENS_PER_RANK: '9216',
    SGLANG_OPT_DEEPGEMM_MEGA_MOE_USE_FP4_ACTS: '1', SGLANG_OPT_DEEPGEMM_MEGA_MOE_USE_MXF4_KIND: '1', SGLANG_OPT_SWA_SPLIT_LEAF_ON_INSERT: '1',
    SGLANG_OPT_UNIFIED_CACHE_FREE_OUT_OF_WINDOW_SLOTS: '1', SGLANG_OPT_USE_CUSTOM_ALL_REDUCE_V2: '0', SGLANG_OPT_USE_DEEPGEMM_MEGA_MOE: '1',
    SGLANG_OPT_USE_JIT_INDEXER_METADATA: '1', SGLANG_OPT_USE_JIT_NORM: '1', SGLANG_OPT_USE_TOPK_V2: '1', SGLANG_RAGGED_VERIFY_MODE: static,
    DYN_SYSTEM_PORT: '20259'}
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
  url: http://10.0.0.2:20259
  metrics_url: http://10.0.0.2:20259/metrics
  named_metrics_urls: {}
- role: frontend
  worker: null
  node: 1
  name: frontend-0
  nodes: [1]
  argv: [python3, -m, dynamo.frontend, --http-port, '8000', --router-mode, kv, --router-session-affinity-ttl-secs,
    '14400', --active-decode-blocks-threshold, None, --active-prefill-tokens-threshold, None, --active-prefill-tokens-threshold-frac,
    None]
  log: n02_frontend_0.out
  env: {DYN_LIFECYCLE_TRACE_ENABLED: '1', OTEL_EXPORT_ENABLED: '1', OTEL_EXPORTER_OTLP_ENDPOINT: 'http://10.0.0.2:20260',
    OTEL_SERVICE_NAME: dynamo-frontend, ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002',
    DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1', PIP_BREAK_SYSTEM_PACKAGES: '1'}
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
  argv: [python3, -I, -m, orchestrator.exporters, otel-collector, --port, '20260', --directory, <logs>/otel]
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
    SRT_WORKER_NODES: n02, SLURMSERVE_URL: 'http://10.0.0.2:8000', SLURMSERVE_MODEL_NAME: deepseek-ai/DeepSeek-V4-Pro-0813,
    SLURMSERVE_MODEL: deepseek-ai/DeepSeek-V4-Pro-0813, SLURMSERVE_LOGS: /logs, SRT_AGG_IPS: 10.0.0.2, SRT_AGG_ENDPOINTS: '10.0.0.2:20259',
    AIPERF_SERVER_METRICS_URLS: 'http://10.0.0.2:20259/metrics', SRT_SERVICE_ETCD_NODES: n01, SRT_SERVICE_ETCD_IPS: 10.0.0.1,
    SRT_SERVICE_ETCD_NODE_COUNT: '1', SRT_SERVICE_ETCD_PORT: '20000', SRT_SERVICE_NATS_NODES: n01, SRT_SERVICE_NATS_IPS: 10.0.0.1,
    SRT_SERVICE_NATS_NODE_COUNT: '1', SRT_SERVICE_NATS_PORT: '20002', INFMAX_CONTAINER_WORKSPACE: /infmax-workspace,
    RESULT_DIR: /logs/agentic, PORT: '8000', IS_MULTINODE: 'false', AIPERF_HTTP_X_DYNAMO_SESSION_ID_FROM_CORRELATION_ID: 'true',
    AIPERF_USE_DYNAMO_CONV_AWARE_ROUTING: '0', AIPERF_REQUIRED_SERVER_METRIC_PREFIX: 'sglang:', TP: '4'}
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
- role: agg
  index: 0
  engine: sglang
  steps: [agg-0]
  gpus: 4
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: null
  flush_body: {}
serving:
  frontend: dynamo
  url: http://10.0.0.2:8000
  frontend_urls: ['http://10.0.0.2:8000']
  node: 1
  model_name: deepseek-ai/DeepSeek-V4-Pro-0813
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
labels: {precision: fp4}
warnings: []
