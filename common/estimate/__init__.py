"""GPU memory and step time of a PyTorch program, from a dry run on a machine with no GPU."""
