# Descriptions for the OpenAPI document, of the fields whose names need no docstring in the source.
# A field's docstring takes precedence, then its schema's section here, then `common`.
common:
  account: Where the time went.
  attempt: The attempt's number, from 1.
  cluster: The cluster's name.
  created_at: The time of submission, in Unix seconds.
  cwd: The absolute directory in which the cluster's file is looked up. By default, the home directory.
  damaged_files: Stored files that cannot be read.
  end: In Unix seconds. Null while it lasts.
  ended_at: In Unix seconds. Null until it has ended.
  env: The environment variables with which the cluster's file is loaded.
  format: The version of this object's format.
  hint: What to do about it.
  isl: The input length in tokens.
  osl: The output length in tokens.
  concurrency: The limit on the requests in flight.
  job: The job's id.
  mocker: A mocker served the point, so its metrics are simulated.
  next_cursor: Pass it as `cursor` to get the next page. Null on the last page.
  node: The node's name.
  nodes: The names of the nodes.
  point: The point's name, which is unique in its job.
  points: The latest result of each finished point.
  recipe: The recipe's path.
  rehearsal: Mockers replaced the recipe's engines.
  role: The step's role, such as `prefill`, `decode` or `frontend`.
  start: In Unix seconds.
  started_at: In Unix seconds.
  step: The step's name, such as `decode-0`.
  sweep: The sweep's id.
  time: In Unix seconds.
  total: The number of entries on all pages.
  variant: The recipe's override, or `base`.
  version: The daemon's version.

Account:
  preparing_s: Time spent importing images and downloading the model, without nodes.
  bring_up_s: Time from the allocation until the deployment was ready.
  warm_up_s: Time spent sending warm-up requests.
  measuring_s: Time spent sending measured requests.
  serving_s: Time for which a deployment without a benchmark served.
  teardown_s: Time spent stopping the steps.
  held_s: Time for which the job held its nodes.
  node_s: "`held_s` multiplied by the node count."
  gpu_s: "`held_s` multiplied by the GPU count."
  measuring_gpu_s: "`measuring_s` multiplied by the GPU count."
  bring_ups: The number of times that a deployment was started.
AttemptView:
  number: The attempt's number, from 1.
  directory: The attempt's absolute directory.
  logs: The absolute directory of its logs and results.
  slurm_job_id: Slurm's id of the allocation.
  slurm_state: The allocation's last known state in Slurm.
  submitted_at: In Unix seconds.
  outcome: Null while it runs. `declined` means that it did not fit a shared allocation.
  cause: The root cause, if it failed.
  spans: The intervals of its phases.
BringUpView:
  workers: The phases of each worker step.
  slowest_step: The step that took longest.
  slowest_nodes: The nodes of `slowest_step`.
  weight_prefetches: The reading of the weights into each node's page cache.
  compile_caches: The state of each node's compile cache.
CanaryStatus:
  verdict: The other points start once it is `passed`.
Cause:
  advice: What to do about it.
  retry: Whether a retry may help, and on which nodes.
  family: The class of the failure.
  file: The path of the file with the evidence.
  line: The line of `file`, from 1.
  text: The text of that line.
ClusterImages:
  images: The entries of the cluster's image cache.
  error: Why the cache cannot be listed.
Collected:
  jobs: The ids of the affected jobs.
  files: The number of files.
  freed_bytes: Their total size.
ComparisonView:
  comparable: False if the runs differ in model, GPU type or workload, or no point matches.
  warnings: Reasons to distrust the comparison.
  points: The points that both sides measured.
  unmatched: One sentence for each point without a valid partner.
  pairs: The matched runs, with their differences.
CompileCacheStatus:
  state: Whether a snapshot was restored, there was none, or the cache is disabled.
  reason: Why the cache is cold or off.
  restored_files: The number of files in the restored snapshot.
DaemonInfo:
  pid: The daemon's process id.
  host: The name of the daemon's machine.
  user: The Unix account that runs the daemon.
  home: The value of `$SLURMSERVE_HOME`.
  socket: The path of the Unix socket.
  log: The path of the daemon's log.
  stats: Counts of jobs, allocations and Slurm queries.
DamagedFile:
  path: The file's absolute path.
  problem: Why it cannot be read.
ErrorReply:
  error: The error.
Event:
  kind: The event's type, such as `state`, `point` or `warning`.
  data: Additional values, which depend on `kind`.
EventPage:
  events: Oldest first.
FactDifference:
  key: A dotted key, such as `recipe.model.container` or `versions.sglang`.
Finding:
  line: The line of the recipe, from 1.
  rule: The check rule's name, which `waive` accepts.
  severity: An error refuses the job unless it is waived.
  fix: What to change.
  waived: The submission waived this rule.
GcRequest:
  older_than_s: Select the jobs that ended more than this many seconds ago.
  dry_run: List the files without removing them.
Health:
  status: Always `ok`.
JobPage:
  revision: The daemon's revision, for `GET /v1/revision`.
JobPoint:
  verdict: Whether the metrics can be trusted.
  notes: Observations that do not invalidate the point.
  ended_at: In Unix seconds.
  warmup_s: The duration of the warm-up.
  measured_s: The duration of the measurement.
  required: The job fails if this point is invalid.
JobView:
  state: "`succeeded`, `failed` and `cancelled` are final. Only a retry or a cancel ends `held`."
  name: The recipe's `name`.
  directory: The job's absolute directory.
  tags: The tags of the submission.
  priority: Jobs with a higher value start first.
  nodes: The number of nodes.
  benchmark: The benchmark's type.
  time_limit_at: When the running allocation reaches its time limit, in Unix seconds.
  endpoint: The deployment's URL, while it is ready.
  attempts: Oldest first.
  waiting_for: What the bring-up is waiting for.
  current: The point that is running.
  planned_points: The number of points that a complete run has.
  cause: The root cause of the failure. During an automatic retry, that of the previous attempt.
  unchecked: What the preflight checks could not verify.
Listener:
  tls_cert: The path of a PEM certificate. Any address beyond loopback needs one.
  tls_key: The path of the certificate's private key.
Listing:
  key: The entry's name in the cache.
  name: The image's reference or path.
  detail: An explanation of `state`.
  digest: The image's digest.
  architecture: The CPU architecture.
  base_digest: For a derived image, the digest of its base.
  dynamo: The Dynamo version that was installed into it.
  script: The setup script that was run in it.
  path: The absolute path of its file.
  size: In bytes.
  used_at: When a job last used it, in Unix seconds.
LogChunk:
  name: The requested name.
  offset: The byte offset of `text`.
  next_offset: Pass it as `offset` to get the next chunk.
  text: The content, with secrets masked.
LogFile:
  path: The absolute path.
  size: In bytes.
  modified_at: In Unix seconds.
MatchedPoint:
  name: The variant's name. Empty if each side has one variant.
  point: The point's name. Empty if its load identifies it.
  changes: By measure key.
MeasureChange:
  a: The value in A.
  b: The value in B.
  regression: The loss exceeds a regression limit.
PhaseSpan:
  phase: The phase of the bring-up.
PointProgress:
  done: The number of finished requests in this stage.
  total: The number of requests in this stage, or 0 if it is unknown.
Problem:
  what: What is wrong.
  where: The file, line or object that it concerns.
QuarantineRequest:
  reason: Shown in the list of nodes.
  for_s: The duration of the quarantine. By default, that of an automatic one.
Quarantined:
  reason: The failure, or the user's text.
  since: In Unix seconds.
  until: In Unix seconds.
Quote:
  file: The log's path.
  line: The line's number, from 1.
  text: The line's text.
Refusal:
  code: The error's stable code, such as `check_failed`.
  error: The error's message.
  findings: The findings of the checks, if they refused it.
Results:
  name: The recipe's `name`.
  state: The job's state.
Revision:
  revision: Changes whenever any job changes.
RunPair:
  a: The job's id in A.
  b: The job's id in B.
  name: The job's name in A.
  differences: The settings and versions that differ.
Span:
  kind: The phase.
Stats:
  nodes: The number of nodes in those allocations.
  quarantined: The number of quarantined nodes.
  slurm_queries: The number of Slurm polls.
  slurm_query_failures: The number of Slurm polls that failed.
  retries: The number of automatic retries.
  webhook_failures: The number of webhook calls that failed.
StepStatus:
  name: The step's name, such as `decode-0`.
  worker: The worker's index in its role. Null for a step that is no worker.
  gpus: The indexes of its GPUs on a node.
  state: The step's state.
  ready_at: When it became ready, in Unix seconds.
  status: The exit status.
  restarts: The number of times that it was restarted.
SubmitRequest:
  cluster: A cluster's name, or the path of a cluster file. By default, the one that `submit` would use in `cwd`.
  sets: Overrides of recipe keys, each as `KEY=VALUE`.
  unsets: Recipe keys to remove.
  reuse: Let the jobs share a running deployment.
  rehearse: Replace the engines with mockers.
  serve_only: Keep the deployment running, without a benchmark.
  tags: Labels by which jobs can be listed.
  setup_script: A script to run in the image before the engines start.
Submitted:
  jobs: The created jobs.
  refused: The variants for which no job was created.
SweepView:
  name: The recipes that were submitted.
  state: "`running` while any job is active. Otherwise, the worst state among its jobs."
  jobs: The ids of its jobs, oldest first.
WeightPrefetchStatus:
  total_bytes: The size of the weights that this node loads.
  duration_s: The time spent reading.
  error: Why reading failed.
WorkerBringUp:
  total_s: The time until the step was ready.
  spans: The intervals of its phases.
