"""Files that other programs load: Slurm hooks, systemd units, rules and dashboards."""
