# GPUs and the fabric.

- id: nvlink-error
  match: [uncorrectable NVLink error, cudaErrorNvlinkUncorrectable]
  family: hardware
  retry: other-nodes
  blames_node: true
  cause: A GPU had an uncorrectable NVLink error. The call in the traceback is innocent.
  advice: Keep the node out of use, and give the site the output of `nvidia-smi nvlink -e`.
- id: ecc-error
  match: [uncorrectable ECC error, cudaErrorECCUncorrectable, CUDA_ERROR_ECC_UNCORRECTABLE, "by GPU node*reason*ECC", hipErrorECCNotCorrectable]
  family: hardware
  retry: other-nodes
  blames_node: true
  cause: A GPU reported a hardware error in its memory. The call in the traceback is innocent.
  advice: Keep the node out of use, and give the site the output of `nvidia-smi -q -d ECC` or `amd-smi metric --ecc`.
- id: peer-memory
  match: or a hardware error
  family: hardware
  retry: other-nodes
  cause: A GPU could not reach another's memory over NVLink. A link has failed, or the other process has died.
  advice: Look for an earlier death in the other logs, and for Xid lines in `dmesg` on these nodes.
- id: gpu-lost
  match:
    - fallen off the bus
    - GPU is lost
    - GpuIsLost
    - GPU*requires reset
    - Unable to determine the device handle for GPU
    - "NVRM: Xid"
  family: hardware
  retry: other-nodes
  blames_node: true
  cause: The driver has lost a GPU.
  advice: The node needs a reset. `dmesg` there has the Xid number for the site.
- id: gpu-driver
  match:
    - Driver/library version mismatch
    - "nvml error: driver not loaded"
    - couldn't communicate with the NVIDIA driver
    - system not yet initialized
    - CUDA_ERROR_SYSTEM_NOT_READY
  family: hardware
  retry: other-nodes
  blames_node: true
  cause: The node's NVIDIA driver or Fabric Manager is not working.
  advice: The site must restart it, or reboot the node.
- id: gpu-held
  match: [is less than desired GPU memory utilization, The memory capacity is unbalanced]
  family: hardware
  retry: other-nodes
  blames_node: true
  cause: Much of a GPU's memory was taken before the engine started, probably by a process of an earlier job.
  advice: "`nvidia-smi` on the node names the holder."
- id: rdma-retries
  match: [transport retry counter exceeded, IBV_WC_RETRY_EXC_ERR, Transport retry count exceeded, "completion*status=12", "completion*with error 12"]
  family: hardware
  retry: other-nodes
  cause: An RDMA peer did not answer. A link is broken, or one node numbers its adapters differently.
  advice: Compare `ibstat` across the nodes and exclude the odd one. If all fail, check the device names in the recipe.
- id: rdma-port-down
  match: ["async*event*port error", IBV_EVENT_PORT_ERR, local catastrophic error, "port*is not active"]
  unless: [skip, ignor]
  family: hardware
  retry: other-nodes
  blames_node: true
  cause: An RDMA port of this node is down.
  advice: Give the site the output of `ibstat` there.
- id: memory-registration
  match: ["registerMem: registration failed"]
  shared: image
  cause: NIXL could not register memory with its transport, often because two copies of UCX are loaded.
  advice: Set NCCL_NET_PLUGIN=none, so that NCCL's plugin does not bring its own UCX.
- id: ucx-devices
  match: no usable transports/devices
  shared: recipe
  cause: UCX has none of the transports or devices that the recipe asks for.
  advice: Check UCX_TLS and UCX_NET_DEVICES against `ucx_info -d` in the container.
- id: gpu-direct
  match: ["Failed to register memory*Bad address", without nvidia-peermem, neither nv_peer_mem]
  family: hardware
  retry: other-nodes
  local: true
  cause: The RDMA adapter cannot register GPU memory, usually because `nvidia_peermem` is not loaded on the node.
  advice: Check `lsmod | grep peermem` there. If no node has it, use a transport that works through dma-buf.
- id: locked-memory
  match: ["ibv_reg_mr*Cannot allocate memory", max locked memory limit, "ibv_create_*Cannot allocate memory"]
  cause: RDMA could not pin memory, because the limit on locked memory is too low.
  advice: Set `ulimit -l unlimited` for the step (`srun --propagate=MEMLOCK`, or the site's slurmd limits).
