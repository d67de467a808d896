"""The operator: injects the sidecar, reports what it cannot see, and replaces pods."""
