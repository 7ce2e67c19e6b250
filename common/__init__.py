"""Everything that knows neither Slurm nor Ray."""
