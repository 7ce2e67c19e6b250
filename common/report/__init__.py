"""Reports for terminals, files, pages and Prometheus."""
