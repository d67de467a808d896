apiVersion: v2
name: rollbackd
description: Restarts a failed AI agent on the last state known to work
type: application
version: 0.1.0
appVersion: 0.1.0
kubeVersion: ">=1.29.0-0"
