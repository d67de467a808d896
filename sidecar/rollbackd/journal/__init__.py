"""The agent's append-only record in the store, the history folded from it, and who may write it."""
