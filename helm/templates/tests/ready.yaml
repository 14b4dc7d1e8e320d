{{- $https := include "gateway.https" . -}}
apiVersion: v1
kind: Pod
metadata:
  {{- include "gateway.metadata" (list . "test") | nindent 2 }}
  annotations:
    helm.sh/hook: test
spec:
  {{- include "gateway.pod" . | nindent 2 }}
  restartPolicy: Never
  containers:
    - name: ready
      {{- include "gateway.image" . | nindent 6 }}
      command:
        - python
        - -c
        - import httpx, sys; print(httpx.get(sys.argv[1], trust_env=False{{ if $https }}, verify=False{{ end }}).raise_for_status().text)
        - http{{ if $https }}s{{ end }}://{{ include "gateway.name" . }}:{{ .Values.service.port | int64 }}/readyz
      resources:
        requests: {cpu: 50m, memory: 64Mi}
        limits: {memory: 128Mi}
      securityContext:
        {{- include "gateway.restricted" . | nindent 8 }}
