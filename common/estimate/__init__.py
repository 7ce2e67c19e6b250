"""Dry runs of PyTorch programs, with no GPU."""
