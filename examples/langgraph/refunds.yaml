state:
  paths: [refunds/state]
store:
  url: refunds/store
recover:
  actions: {crash: rollback} # by default a crash gets a plain restart
