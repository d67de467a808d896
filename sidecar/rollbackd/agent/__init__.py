"""Stopping and starting the agent, and hearing from it."""
