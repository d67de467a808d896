"""Read-only views of a history."""
