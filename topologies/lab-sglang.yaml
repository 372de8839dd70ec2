# Real SGLang prefill and decode workers on the CPU, with a Mooncake KV transfer, behind Dynamo.
#   slurmserve lab up --engine sglang
#   slurmserve submit topologies/lab-sglang.yaml --cluster lab --wait
schema: 2
name: lab-sglang

model:
  path: hf:HuggingFaceTB/SmolLM2-135M-Instruct
  container: lab
  precision: bf16

resources: {gpus_per_node: 8}

engine: sglang

roles:
  prefill:
    nodes: 1
    workers: 1
    gpus: 1
    args: &cpu
      device: cpu
      # Most CPUs have no bfloat16 instructions.
      dtype: float32
      attention-backend: torch_native
      sampling-backend: pytorch
      disable-overlap-schedule: true
      disable-radix-cache: true
      max-total-tokens: 8192
      max-running-requests: 16
      disaggregation-transfer-backend: mooncake
  decode:
    nodes: 1
    workers: 1
    gpus: 1
    args:
      <<: *cpu
      # The default pins host memory through CUDA.
      disaggregation-decode-retraction-backup: cpu_tensor

frontend:
  type: dynamo
  enable_multiple_frontends: false

dynamo:
  install: false

benchmark:
  type: sa-bench
  isl: 64
  osl: 16
  concurrencies: [1, 4]
  num_prompts_mult: 2
  num_warmup_mult: 1
