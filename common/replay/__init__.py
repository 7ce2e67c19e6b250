"""Runs the policies over a recorded history."""
