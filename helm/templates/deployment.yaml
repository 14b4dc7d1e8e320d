{{- $delay := dig "drain_delay" 0 .Values.settings | ceil | int64 -}}
{{- $timeout := dig "drain_timeout" 25 .Values.settings | ceil | int64 -}}
apiVersion: apps/v1
kind: Deployment
metadata:
  {{- include "gateway.metadata" (list . "gateway") | nindent 2 }}
spec:
  {{- if not .Values.autoscaling.enabled }}
  replicas: {{ .Values.replicaCount | int64 }}
  {{- end }}
  strategy:
    # Pods with wrong settings never become ready, and the old ones go on serving.
    rollingUpdate: {maxUnavailable: 0}
  selector:
    matchLabels:
      {{- include "gateway.selector" (list . "gateway") | nindent 6 }}
  template:
    metadata:
      labels:
        {{- merge (include "gateway.labels" (list . "gateway") | fromYaml) (.Values.podLabels | default dict) | toYaml | nindent 8 }}
      annotations:
        checksum/settings: {{ include "gateway.settings" . | sha256sum | quote }}
        {{- with .Values.podAnnotations }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
    spec:
      {{- include "gateway.pod" . | nindent 6 }}
      {{- with .Values.affinity }}
      affinity:
        {{- toYaml . | nindent 8 }}
      {{- end }}
      # preStop, then drain_delay, then drain_timeout, and five seconds to exit.
      terminationGracePeriodSeconds: {{ add $delay $delay $timeout 5 }}
      containers:
        - name: gateway
          {{- include "gateway.image" . | nindent 10 }}
          args: [serve, --config, /etc/gateway/gateway.yaml]
          {{- if or .Values.secretEnv .Values.extraEnv }}
          env:
            {{- range $name, $secret := .Values.secretEnv }}
            - name: {{ $name | quote }}
              valueFrom:
                secretKeyRef: {{ toJson $secret }}
            {{- end }}
            {{- with .Values.extraEnv }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
          {{- end }}
          ports:
            - {name: http, containerPort: 8000}
          startupProbe:
            # A tokenizer from the Hub is downloaded before the first reply.
            httpGet: {path: /healthz, port: http}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          {{- if $delay }}
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ $delay | quote }}]}
          {{- end }}
          resources:
            {{- toYaml .Values.resources | nindent 12 }}
          securityContext:
            {{- include "gateway.restricted" . | nindent 12 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/gateway, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: settings
          configMap:
            name: {{ include "gateway.name" . }}
        - name: tmp
          emptyDir: {}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
