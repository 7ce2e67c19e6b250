"""The simulated GPU and throw-away clusters, for the demo and the tests."""
