"""Runs, timelines and decisions, in SQLite or PostgreSQL."""
