"""The API server: calls, watches, and tasks that react to them."""
