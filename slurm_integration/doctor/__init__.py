"""Checks of a Slurm site. Each finding comes with the lines that mend it."""
