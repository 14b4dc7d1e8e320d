{{- if .Values.redis.enabled }}
{{- $size := .Values.redis.maxMemoryMiB | int64 }}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gateway.metadata" (list . "redis") | nindent 2 }}
spec:
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels:
      {{- include "gateway.selector" (list . "redis") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- include "gateway.selector" (list . "redis") | nindent 8 }}
    spec:
      {{- include "gateway.pod" . | nindent 6 }}
      containers:
        - name: redis
          image: {{ .Values.redis.image | quote }}
          args: [--protected-mode, "no", --save, "", --maxmemory, {{ $size }}mb, --maxmemory-policy, allkeys-lru]
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe:
            tcpSocket: {port: redis}
          resources:
            # Fragmentation and client buffers come on top of maxmemory.
            requests: {cpu: 50m, memory: {{ add $size 32 }}Mi}
            limits: {memory: {{ add $size $size 32 }}Mi}
          securityContext:
            {{- include "gateway.restricted" . | nindent 12 }}
            runAsUser: 999
---
apiVersion: v1
kind: Service
metadata:
  {{- include "gateway.metadata" (list . "redis") | nindent 2 }}
spec:
  selector:
    {{- include "gateway.selector" (list . "redis") | nindent 4 }}
  ports:
    - {name: redis, port: 6379, targetPort: redis}
---
# It holds answers and has no password, so only the gateway may reach it.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  {{- include "gateway.metadata" (list . "redis") | nindent 2 }}
spec:
  podSelector:
    matchLabels:
      {{- include "gateway.selector" (list . "redis") | nindent 6 }}
  policyTypes: [Ingress]
  ingress:
    - ports:
        - port: redis
      from:
        - podSelector:
            matchLabels:
              {{- include "gateway.selector" (list . "gateway") | nindent 14 }}
{{- end }}
