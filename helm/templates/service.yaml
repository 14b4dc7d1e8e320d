apiVersion: v1
kind: Service
metadata:
  {{- include "gateway.metadata" (list . "gateway") | nindent 2 }}
  {{- with .Values.service.annotations }}
  annotations:
    {{- toYaml . | nindent 4 }}
  {{- end }}
spec:
  type: {{ .Values.service.type }}
  selector:
    {{- include "gateway.selector" (list . "gateway") | nindent 4 }}
  ports:
    - name: http
      port: {{ .Values.service.port | int64 }}
      targetPort: http
      {{- if include "gateway.https" . }}
      appProtocol: https
      {{- end }}
