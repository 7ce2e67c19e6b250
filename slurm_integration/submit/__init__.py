"""From `job_submit.lua` to a decision and back, while `sbatch` waits."""
