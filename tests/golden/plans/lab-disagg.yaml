recipe: topologies/lab-disagg.yaml
variant: base
name: lab-disagg
nodes: 2
gpus_per_node: 8
sbatch:
- {nodes: '2', ntasks: '2', ntasks-per-node: '1', gpus-per-node: '8', mem: '0', partition: lab, time: '00:30:00'}
model: {source: 'hf:HuggingFaceTB/SmolLM2-135M-Instruct', revision: null, weights: false}
images: {}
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
  argv: [python3, -m, dynamo.mocker, --model-path, HuggingFaceTB/SmolLM2-135M-Instruct, --model-name, SmolLM2-135M-Instruct,
    --disaggregation-mode, prefill, --engine-type, vllm, --speedup-ratio, '10.0', --data-parallel-size, '1', --num-gpu-blocks-override,
    '16384', --max-num-seqs, '256', --max-num-batched-tokens, '8192', --request-plane, tcp, --bootstrap-ports, '20003']
  log: n01_prefill_w0.out
  env: {ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002', DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1',
    DYN_EVENT_PLANE: nats, DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn', HEAD_NODE_IP: 10.0.0.1,
    DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS: '["generate"]', DYN_SYSTEM_PORT: '20004'}
  inherited_env: {}
  rank: 0
  gpus: [0, 1, 2, 3, 4, 5, 6, 7]
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container: null
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.1:20004
  metrics_url: http://10.0.0.1:20004/metrics
  named_metrics_urls: {}
- role: decode
  worker: 0
  node: 1
  name: decode-0
  nodes: [1]
  argv: [python3, -m, dynamo.mocker, --model-path, HuggingFaceTB/SmolLM2-135M-Instruct, --model-name, SmolLM2-135M-Instruct,
    --disaggregation-mode, decode, --engine-type, vllm, --speedup-ratio, '10.0', --data-parallel-size, '1', --num-gpu-blocks-override,
    '16384', --max-num-seqs, '256', --max-num-batched-tokens, '8192', --request-plane, tcp]
  log: n02_decode_w0.out
  env: {ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002', DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1',
    DYN_EVENT_PLANE: nats, DYN_LOG: 'info,dynamo_runtime::pipeline::network::ingress::push_handler=warn', HEAD_NODE_IP: 10.0.0.1,
    DYN_SYSTEM_USE_ENDPOINT_HEALTH_STATUS: '["generate"]', DYN_SYSTEM_PORT: '20005'}
  inherited_env: {}
  rank: 0
  gpus: [0, 1, 2, 3, 4, 5, 6, 7]
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container: null
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready: []
  critical: true
  timeout_s: null
  url: http://10.0.0.2:20005
  metrics_url: http://10.0.0.2:20005/metrics
  named_metrics_urls: {}
- role: frontend
  worker: null
  node: 0
  name: frontend-0
  nodes: [0]
  argv: [python3, -m, dynamo.frontend, --http-port, '8000']
  log: n01_frontend_0.out
  env: {ETCD_ENDPOINTS: 'http://10.0.0.1:20000', NATS_SERVER: 'nats://10.0.0.1:20002', DYN_REQUEST_PLANE: tcp, DYN_SKIP_SGLANG_LOG_FORMATTING: '1',
    DYN_EVENT_PLANE: nats}
  inherited_env: {}
  rank: 0
  gpus: []
  uneven_gpus: []
  tasks: 1
  mpi: null
  srun_options: {mem: '0', whole: ''}
  container: null
  preamble: []
  after: [etcd, nats]
  lifetime: service
  ready:
  - {kind: http, target: 'http://10.0.0.1:8000/health', status: 200, timeout_s: null}
  critical: true
  timeout_s: null
  url: http://10.0.0.1:8000
  metrics_url: http://10.0.0.1:8000/metrics
  named_metrics_urls: {}
workers:
- role: prefill
  index: 0
  engine: mocker
  steps: [prefill-0]
  gpus: 8
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: null
  flush_body: {}
- role: decode
  index: 0
  engine: mocker
  steps: [decode-0]
  gpus: 8
  instances: 1
  has_gateway: false
  restart: null
  flush_urls: null
  flush_body: {}
serving:
  frontend: dynamo
  url: http://10.0.0.1:8000
  frontend_urls: ['http://10.0.0.1:8000']
  node: 0
  model_name: SmolLM2-135M-Instruct
  deadline_s: 7200.0
  etcd_url: http://10.0.0.1:20000
  namespace: dynamo
  router_instances: null
  router_keeps_state: true
  conditional_prefill: false
  fatal_log_markers: true
  fatal_log_patterns: []
benchmark: {type: sa-bench, node: 0}
points:
- {isl: 128, osl: 32, concurrency: 1, name: c1, num_prompts: 4, warmup_prompts: 1, result_file: sa-bench_isl_128_osl_32/results_concurrency_1_gpus_16_ctx_8_gen_8.json}
- {isl: 128, osl: 32, concurrency: 4, name: c4, num_prompts: 16, warmup_prompts: 4, result_file: sa-bench_isl_128_osl_32/results_concurrency_4_gpus_16_ctx_8_gen_8.json}
- {isl: 128, osl: 32, concurrency: 16, name: c16, num_prompts: 64, warmup_prompts: 16, result_file: sa-bench_isl_128_osl_32/results_concurrency_16_gpus_16_ctx_8_gen_8.json}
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
labels: {precision: bf16, dynamo_version: 1.6.1}
warnings: []
