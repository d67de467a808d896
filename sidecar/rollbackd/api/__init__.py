"""HTTP routes and metrics. They are handed what they call."""
