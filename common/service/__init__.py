"""The control loop, its API, and the executor that carries out decisions."""
