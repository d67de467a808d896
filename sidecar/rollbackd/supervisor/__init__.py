"""The wiring: the tasks that make a sidecar out of the other packages."""
