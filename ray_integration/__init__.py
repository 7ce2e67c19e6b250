"""Ray in, records out; decisions in, Ray out."""
