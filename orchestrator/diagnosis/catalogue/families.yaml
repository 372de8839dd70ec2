# Broad keywords that classify an error which no other rule matches. They never make a line an error.

- id: family-kernel
  kind: family
  family: unknown
  match: [illegal memory access, device-side assert, illegal instruction, misaligned address, BLAS_STATUS_, HSA_STATUS_ERROR, kernel execute failed]
  cause: A GPU kernel failed
  advice: >-
    This is usually a bug in one kernel for these shapes, so try another attention or MoE backend, or another
    image. If it happens on one node only, suspect that node.
- id: family-gpu
  kind: family
  family: hardware
  retry: other-nodes
  blames_node: true
  match:
    - " ECC "
    - uncorrectable
    - xid
    - row remap
    - hardware error
    - hardware fault
    - fabric*manager
    - NVMLError_Unknown
    - "nvml error"
    - Failed to initialize NVML
    - CUDA unknown error
    - "CUDA error: unknown error"
    - CUDA driver initialization failed
    - "Cuda failure*initialization error"
    - No CUDA GPUs are available
    - no CUDA-capable device
    - machine check
    - overheat
    - NVMLError_DriverNotLoaded
    - NVMLError_LibRmVersionMismatch
    - CUDA_ERROR_CONTAINED
  cause: The node's GPUs or their driver look faulty
  advice: Run on other nodes, and check `nvidia-smi` and `dmesg` on this one.
- id: family-node
  kind: family
  family: hardware
  retry: other-nodes
  local: true
  match:
    - "nvidia-container-cli: *error"
    - /dev/nvidia
    - /dev/kfd
    - No HIP GPUs are available
    - no GPUs found
    - no ROCm-capable device
    - nvidia-persistenced
    - Unexpected error from cudaGetDeviceCount
    - seccomp
    - "pyxis*/sys/fs/cgroup"
    - peermem
    - nv_peer_mem
    - "CUDA error: initialization error"
    - launch timed out and was terminated
    - nvmlInit
    - Found no NVIDIA driver
    - CUDA_ERROR_NO_DEVICE
  unless: [requirement error, unsatisfied condition, unknown device, forward compatibility, No module named]
  cause: The node's kernel, drivers or container tools are not set up as the job needs
  advice: Run on other nodes. If they fail alike, tell the site's administrators.
- id: family-slurm
  kind: family
  family: slurm
  retry: other-nodes
  local: true
  match:
    - job credential
    - Munge *code
    - Zero Bytes were transmitted
    - Communication connection failure
    - Error configuring interconnect
    - waiting for task launch
    - "task* launch failed"
    - Invalid user id
    - Slurmd could not
    - "execve()*slurm_script"
    - container_p_
    - container_g_
  cause: Slurm's own services failed on a node
  advice: Run on other nodes, and tell the site's administrators.
- id: family-setting
  kind: family
  match:
    - Permission denied
    - Operation not permitted
    - Read-only file system
    - command not found
    - undefined symbol
    - cannot open shared object
    - authorization violation
    - authentication
    - Unauthorized
    - certificate verify failed
    - SSL*wrong version number
    - "Errno 101] Network is unreachable"
    - Host key verification failed
    - OfflineModeIsEnabled
    - offline mode is enabled
  cause: The image or the environment is not set up as the program needs
  advice: Correct the image, the mounts or the permissions. Another attempt would fail in the same way.
- id: family-fabric
  kind: family
  family: hardware
  retry: other-nodes
  match:
    - ibv_
    - mlx5
    - ionic
    - bnxt_re
    - XGMI
    - NET/IB
    - InfiniBand
    - " RDMA"
    - " RNIC"
    - NVLink
    - NVSwitch
    - NVLS
    - " IMEX"
    - nvshmem
    - local protection error
    - link *down
    - completion with error
    - No route to host
    - Input/output error
    - Remote I/O error
    - Structure needs cleaning
    - Host is down
    - Network is down
    - modify QP
    - Work Request Flushed
    - NET/OFI
    - fi_cq_read
    - EFA device
    - "libfabric:*:cq:"
    - Destination is unreachable
    - unspecified launch failure
    - transport endpoint
  unless:
    - ^ValueError
    - ^Assertion
    - ^TypeError
    - ^ImportError
    - ^ModuleNotFoundError
    - ^AttributeError
    - ^KeyError
    - ^NotImplementedError
    - Assertion error
    - out of memory
    - cuMemCreate
    - is not installed
    - is not supported
  cause: The fabric, a device or the storage failed
  advice: Run on other nodes. If they fail alike, check the device names and transport settings in the recipe.
- id: family-cache-race
  kind: family
  family: transient
  retry: same-nodes
  local: true
  match:
    - No such file*.tmp.pid
    - No such file*triton/cache
    - No such file*torchinductor
    - No such file*torch_compile_cache
    - No such file*.incomplete
    - Directory not empty
    - file too short
    - "File exists*cache"
    - database is locked
    - Could not get lock
  cause: Processes got in each other's way while using one cache
  advice: Keep the compilers' caches (TRITON_CACHE_DIR, VLLM_CACHE_ROOT) on a local disk, or fill them beforehand.
- id: family-program
  kind: family
  shared: image
  match: [^ImportError, ^ModuleNotFoundError, ^AttributeError, ^TypeError, ^NameError, ^SyntaxError, ^UnboundLocalError]
  cause: The packages in the image do not fit each other, the model or these settings
  advice: Use an image whose engine and Dynamo versions support this model and these flags.
- id: family-download
  kind: family
  family: transient
  retry: same-nodes
  local: true
  match:
    - too*many*requests
    - rate limit
    - "error code: 429"
    - "error code: 50"
    - "Server Error*https://"
    - "status 50*https://"
    - "error sending request*https://"
    - "couldn't connect to 'https://"
    - HTTPSConnectionPool
    - SSL*EOF
    - IncompleteRead
    - Consistency check failed
    - hf_transfer*error
    - CAS service error
    - Response ended prematurely
    - Hash Sum mismatch
    - early EOF
    - (SlowDown)
    - "curl: ("
    - to download
    - download failed
    - "(from versions: none)"
  unless: [Client Error*Not Found, certificate]
  cause: A download failed, perhaps only for a moment
  advice: Fetch models, images and packages before the job starts, so that it needs nothing from outside.
- id: family-service
  kind: family
  family: transient
  retry: same-nodes
  match:
    - timed out
    - TimeoutError
    - "Timeout:"
    - timeout
    - deadline*exceeded
    - not receive*within
    - no response
    - not respond
    - temporarily
    - Temporary failure
    - try again later
    - please try again
    - connection
    - ConnectionError
    - monitoredBarrier
    - by another process
    - " Server Error"
    - Service Unavailable
    - "code = Unavailable"
    - "status: Unavailable"
    - Bad Gateway
    - no servers available
    - transport error
    - h2 protocol error
    - Interrupted system call
    - gaierror
    - dns error
    - RPC_FAIL
    - rpc error
    - to connect
    - not connect
    - couldn't connect
    - error sending request
    - unexpected EOF
    - Could not resolve host
    - Name or service not known
    - unreachable
    - DistNetworkError
    - DistStoreError
    - TCPStore
    - connectFullMesh failed
    - leader changed
    - no leader
    - " lease"
    - slow consumer
    - remote agent
    - NIXL_ERR_NOT_FOUND
    - retries
    - Cannot assign requested address
    - Text file busy
    - Device or resource busy
  unless:
    - "^ValueError*timeout"
    - "^AssertionError*timeout"
    - ^KeyError
    - ValidationError
    - unreachable code
    - not support
    - code = InvalidArgument
    - code = ResourceExhausted
  cause: A network or a service failed, perhaps only for a moment
  advice: Try again. If it recurs, check that the service runs and that the nodes can reach it.
- id: family-configuration
  kind: family
  shared: recipe
  match:
    - ValueError
    - Assertion
    - KeyError
    - Implemented
    - Validation*error
    - FileNotFoundError
    - not found
    - ADirectoryError
    - MemoryError
    - Cannot allocate memory
    - out of
    - JSONDecodeError
    - bad_alloc
    - No such file
    - does not exist
    - No module named
    - Support
    - Compatible
    - not allowed
    - not enough
    - insufficient
    - invalid
    - unknown
    - unrecognized
    - mismatch
    - must
    - should be
    - divisible
    - exceed
    - too large
    - too long
    - too small
    - require
    - missing
    - expected
    - Bad Request
    - parse
  cause: The recipe, the model or the image is wrong for this run
  advice: Correct what the message names. Another attempt would fail in the same way.
