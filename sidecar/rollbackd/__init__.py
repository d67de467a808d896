"""Restarts a failed agent on the last state known to work."""
