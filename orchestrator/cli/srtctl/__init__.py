"""Options and output files for compatibility with srt-slurm's `srtctl`."""
