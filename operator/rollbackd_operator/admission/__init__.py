"""The webhook: which pods get a sidecar, what it looks like, and which pods are refused."""
