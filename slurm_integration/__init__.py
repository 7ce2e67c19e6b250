"""Slurm in, records out; decisions in, Slurm out."""
