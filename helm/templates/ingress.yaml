{{- if .Values.ingress.enabled }}
{{- $settings := .Values.settings }}
{{- /* An unstreamed answer is silent to its end, and the gateway's own 504 should come first. */}}
{{- $longest := dig "total_timeout" 900 $settings | ceil }}
{{- range $settings.models }}
{{- $longest = max $longest (dig "total_timeout" 0 . | ceil) }}
{{- end }}
{{- $patience := add $longest 60 | toString }}
{{- $nginx := dict
  "nginx.ingress.kubernetes.io/proxy-buffering" "off"
  "nginx.ingress.kubernetes.io/proxy-read-timeout" $patience
  "nginx.ingress.kubernetes.io/proxy-send-timeout" $patience
  "nginx.ingress.kubernetes.io/proxy-body-size" (dig "max_body_bytes" 16777216 $settings | int64 | toString)
}}
{{- if include "gateway.https" . }}
{{- $_ := set $nginx "nginx.ingress.kubernetes.io/backend-protocol" "HTTPS" }}
{{- end }}
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  {{- include "gateway.metadata" (list . "gateway") | nindent 2 }}
  annotations:
    {{- mergeOverwrite $nginx (.Values.ingress.annotations | default dict) | toYaml | nindent 4 }}
spec:
  {{- with .Values.ingress.className }}
  ingressClassName: {{ quote . }}
  {{- end }}
  {{- with .Values.ingress.tlsSecretName }}
  tls:
    - secretName: {{ quote . }}
      hosts: [{{ required "ingress.tlsSecretName needs ingress.host" $.Values.ingress.host | quote }}]
  {{- end }}
  rules:
    - http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: {{ include "gateway.name" . }}
                port: {name: http}
      {{- with .Values.ingress.host }}
      host: {{ quote . }}
      {{- end }}
{{- end }}
