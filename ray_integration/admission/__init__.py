"""Fair share for Ray: a gate for tasks and actors, and a queue for jobs."""
