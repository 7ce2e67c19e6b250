"""What a job will need: a bound with its evidence, or no answer."""
