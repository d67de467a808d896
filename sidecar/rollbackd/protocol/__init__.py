"""What crosses a socket: the agent's calls, status, and the operator's signed commands."""
