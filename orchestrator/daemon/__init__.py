"""The daemon: accepts jobs, submits them to Slurm, monitors and retries them, and answers queries.

Calls follow the imports, down this list. No layer calls back into a higher one: `dispatch` learns of changes
through the queue in `state.change_tracker` and the wake-up event in `scheduling.scheduler_control`.

    service      the interface that the REST API calls
    submission   recipes to job directories
    dispatch     owns the background tasks, and starts a runner for each scheduled job
    lifecycle    runs one job: preparation, sbatch, monitoring, outcome, retry
    scheduling   which queued jobs may start; Slurm polling
    queries      views, logs and estimates
    inputs       digests of everything that a job reads
    state        jobs in memory, and every transition of their records
    storage      job directories, the index, locks and the quarantine
"""
