"""What the service does on any scheduler, one feature to a module."""
