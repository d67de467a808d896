"""What `helm test` runs: the chart's demo agent must be rolled back for poison, and not for an outage."""
