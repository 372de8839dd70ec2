# One real vLLM worker on the CPU, behind Dynamo. It is aggregated: the lab's vLLM has no KV connector.
#   slurmserve lab up --engine vllm
#   slurmserve submit topologies/lab-vllm.yaml --cluster lab --wait
schema: 2
name: lab-vllm

model:
  path: hf:HuggingFaceTB/SmolLM2-135M-Instruct
  container: lab
  precision: bf16

resources: {gpus_per_node: 8}

engine:
  type: vllm
  connector: none
  set_visible_devices: true

roles:
  agg:
    nodes: 1
    workers: 1
    gpus: 1
    args:
      # Most CPUs have no bfloat16 instructions.
      dtype: float32
      max-model-len: 1024
      enforce-eager: true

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
