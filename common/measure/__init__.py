"""GPU sources and the node agent."""
