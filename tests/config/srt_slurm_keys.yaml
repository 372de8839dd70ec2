# The keys of srt-slurm 3.2's recipe and cluster file, by block. Every role, engine and exporter has the same keys.
cluster:
  "": cloud cluster containers default_account default_bash_preamble default_gpu_exporter default_gpu_type
    default_health_check default_host_setup default_mounts default_nvswitch_exporter default_partition
    default_reuse_container default_sbatch_directives default_time_limit docker_args docker_gpus git_http_version
    gpus_per_node launcher model_paths network_interface nginx_raise_ulimit output_dir port_bases preflight
    release_nodes_before_postprocess reporting srtctl_root telemetry use_exclusive_sbatch_directive
    use_gpus_per_node_directive use_het_jobs use_segment_sbatch_directive visible_devices_env
  default_host_setup: commands ignore_failure nodes teardown timeout_seconds
recipe:
  "": benchmark chaos container_mounts dynamo enable_config_dump engine environment extra_mount frontend health_check
    host_setup identity model name observability output post_eval profiling reporting resources reuse_container roles
    sbatch_directives schema services setup_script slurm srun_options sweep telemetry
  model: container hf_snapshot_path path precision stage_dir
  resources: gpu_type gpus_per_node het_jobs spread_workers
  slurm: account partition time_limit
  engine: allow_prefill_decode_colocation allow_prefill_decode_colocation_across_nodes block_size connector
    data_parallel_size decode_speedup_ratio dp_launch_mode dynamo enable_chunked_prefill enable_prefix_caching
    engine_type failover gpu_type kv_cache_dtype kv_transfer_bandwidth max_num_batched_tokens max_num_seqs
    mooncake_protocol multi_node_launch num_gpu_blocks_override num_workers numa_cpu_bind numa_memory_bind
    preemption_mode publish_events_and_metrics publish_metrics sequential_node_start served_model_name
    set_visible_devices speedup_ratio startup_time type vllm_serve_binary
  engine.dynamo: front_procs registration_env
  roles.agg: args container critical engine env extra_args gpu_indices gpus kv_events mooncake_store_config nodes
    restart sidecar srun_options workers
  roles.agg.restart: backoff_seconds max_backoff_seconds max_restarts policy
  frontend: args container_image ctx_router enable_multiple_frontends env epp_config gen_router load_balancer
    nginx_container nginx_keepalive_timeout nginx_listen_backlog nginx_raise_ulimit nginx_request_buffering
    nginx_session_affinity nginx_session_affinity_header nginx_session_affinity_parent_header nginx_tree_affinity
    num_additional_frontends numa_bind placement router_policy_config server_config_extra type
  frontend.placement: node
  dynamo: event_plane install request_plane sidecar sidecar_args sidecar_binary sidecar_context_length sidecar_port
    sidecar_startup_timeout source top_of_tree
  dynamo.source: git patches pypi rev router_plugin_crate sha wheel
  benchmark: agentperf_client_dir agentperf_config aiperf_args aiperf_package categories colocate_with_frontend command
    concurrencies concurrency container_image custom_tokenizer dataset_cache_dir dataset_name dataset_path endpoint env
    isl itl_threshold_ms max_context_length max_tokens mooncake_workload num_examples num_prompts_mult num_requests
    num_shots num_threads num_warmup_mult osl placement prefix_ratios random_range_ratio repeat req_rate
    reuse_http_connections slow_down_sleep_time slow_down_wait_time stream_output sweep target_port target_service
    temperature top_k top_p trace_file ttft_threshold_ms type use_chat_template
  benchmark.placement: node
  benchmark.sweep: mode parameters
  profiling: aggregated benchmark_duration_secs capture_range_end decode delay_secs detailed_trace_annotation
    duration_secs extra_nsys_args nsys_extract_output_file nsys_extract_tables nsys_library_paths nsys_trace prefill
    trace_fork_before_exec type
  profiling.prefill: capture_scope start_step stop_step worker_index worker_rank
  profiling.decode: capture_scope start_step stop_step worker_index worker_rank
  profiling.aggregated: capture_scope start_step stop_step worker_index worker_rank
  health_check: extra_fatal_log_patterns fatal_log_markers interval_seconds max_attempts
  observability: enable_otel enabled nsys otel_endpoint tachometer
  observability.tachometer: binary_path collect_interval_ms compaction_threads dcgm_exporter default_exporters
    default_gpu_exporter enabled extra_metadata node_exporter process_exporter shutdown_grace_secs storage_subdir
    sync_interval_secs
  observability.nsys: capture_window cpu_sampling enabled nvtx_injection_path report_timeout_secs
  telemetry: clock_sync_check collect_interval_ms collector_join_timeout_seconds cpu_power cpu_power_exporter
    dcgm_exporter enabled nvswitch_exporter request_timeout_seconds required startup_timeout_seconds storage_subdir
  telemetry.dcgm_exporter: binary command container_image gpu_extra_labels gpu_extra_metrics gpu_labels gpu_metrics kind
    port
  telemetry.dcgm_exporter.gpu_labels: identity index instance
  telemetry.dcgm_exporter.gpu_metrics: gpu_util power sm_active temperature
  telemetry.dcgm_exporter.gpu_metrics.power: metric scope
  telemetry.dcgm_exporter.gpu_metrics.gpu_util: metric
  telemetry.dcgm_exporter.gpu_metrics.sm_active: metric
  telemetry.dcgm_exporter.gpu_metrics.temperature: metric
  telemetry.cpu_power_exporter: port source
  telemetry.cpu_power: enabled required sample_interval_seconds source startup_timeout_seconds storage_subdir
  host_setup: commands ignore_failure nodes teardown timeout_seconds
  services: args build_command build_timeout_seconds command container cpu_bind cpus_per_task critical enabled env
    external host_native inherit_discovery_env metrics name nodes options placement preamble readiness source
    srun_options start terminal type
  services.source: git path rev sha
  services.placement: node per pool
  services.readiness: file http interval_seconds log port tcp timeout_seconds
  services.readiness.tcp: port
  services.readiness.http: path port status
  services.readiness.log: pattern
  services.readiness.file: path
  services.metrics: name nodes path port
  post_eval: command container_image passthrough_env
  identity: container frameworks model
  identity.model: repo revision
  identity.container: image
