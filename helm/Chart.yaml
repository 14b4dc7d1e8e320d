apiVersion: v2
name: generate-gateway
description: A stateless OpenAI-compatible gateway over raw /generate inference backends.
type: application
version: 0.1.0
appVersion: "0.1.0"
kubeVersion: ">=1.27.0-0"
