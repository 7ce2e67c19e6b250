"""Policies: pure functions from a snapshot and settings to decisions with reasons."""
