# ROCm, RCCL and MoRI. RCCL logs under NCCL's name, so NCCL's rules apply to it too.

- id: amd-gpu-hang
  match: HW Exception by GPU node
  family: hardware
  retry: other-nodes
  local: true
  cause: A GPU hung, and the driver reset it. A faulty GPU and a kernel that never ends both cause this.
  advice: If it recurs on other nodes, try another attention or MoE backend. `dmesg` on the node has amdgpu's report.
- id: amd-memory-fault
  match: [Memory access fault by GPU node, "Memory Fault Error [host", "Aborting with error*HSA_STATUS_ERROR_MEMORY"]
  family: unknown
  local: true
  cause: A GPU kernel accessed memory that is not mapped, which is usually a bug in one kernel for these shapes.
  advice: Try another attention or MoE backend, or another image. AMD_SERIALIZE_KERNEL=3 identifies the kernel.
- id: rccl-ipc
  match: hipIpcGetMemHandle failed
  shared: image
  cause: The ranks cannot share GPU memory, because the image's IPC mode does not fit the node's driver.
  advice: Change HSA_ENABLE_IPC_MODE_LEGACY, which some images set, from 1 to 0 or back.
- id: mori-heap
  match: ["Out of *heap memory!"]
  shared: recipe
  cause: MoRI's symmetric heap is too small for its dispatch buffers.
  advice: Raise MORI_SHMEM_HEAP_SIZE, or lower the number of tokens that each rank dispatches.
- id: mori-provider
  match: device detected but lib*not available at runtime
  shared: image
  cause: The image lacks the verbs provider of the node's RDMA adapters, which MoRI needs.
  advice: Use an image built for these adapters, or mount the host's library into the container.
- id: mori-registration
  kind: vague
  match: ["RegisterRdmaMemoryRegion failed!", ibv_reg_mr and dmabuf registration both failed]
  local: true
  cause: MoRI could not register memory with the RDMA adapter.
  advice: Check `ulimit -l` in the step, and that the image's verbs provider fits the node's driver.
