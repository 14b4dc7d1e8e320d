apiVersion: v1
kind: ConfigMap
metadata:
  {{- include "gateway.metadata" (list . "gateway") | nindent 2 }}
data:
  gateway.yaml: {{ include "gateway.settings" . | toJson }}
