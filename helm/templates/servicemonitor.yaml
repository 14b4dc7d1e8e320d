{{- if .Values.serviceMonitor.enabled }}
apiVersion: monitoring.coreos.com/v1
kind: ServiceMonitor
metadata:
  {{- include "gateway.metadata" (list . "gateway") | nindent 2 }}
    {{- with .Values.serviceMonitor.labels }}
    {{- toYaml . | nindent 4 }}
    {{- end }}
spec:
  selector:
    matchLabels:
      {{- include "gateway.selector" (list . "gateway") | nindent 6 }}
  endpoints:
    - port: http
      path: /metrics
      {{- if include "gateway.https" . }}
      scheme: https
      # Prometheus calls a pod's address, which no certificate names, and sends no secret.
      tlsConfig: {{ .Values.serviceMonitor.tlsConfig | default (dict "insecureSkipVerify" true) | toJson }}
      {{- end }}
{{- end }}
