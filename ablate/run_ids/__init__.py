"""Run ids: hashes of everything that decides a run's result, and of nothing else."""
