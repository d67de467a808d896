# Paths are relative to this file. The times are short, so that there is little to wait for.
state:
  paths: [state]
store:
  url: store
checkpoint:
  interval: 1s
  confirmAfter: 2s
detect:
  # Setting this makes heartbeats count from the first start. Until one came, mere uptime would pass for
  # working, and importing LangGraph can take longer than confirmAfter.
  heartbeatTimeout: 2m
