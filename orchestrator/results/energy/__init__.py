"""GPU power samples, their integration to energy, and the files of srt-slurm's power directory."""
