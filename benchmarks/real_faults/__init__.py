"""Recovery with real processes and the default timers: the cases, their agent, and the harness that runs them."""
