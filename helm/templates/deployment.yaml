{{- $delay := dig "drain_delay" 0 .Values.settings | ceil | int64 -}}
{{- $timeout := dig "drain_timeout" 25 .Values.settings | ceil | int64 -}}
{{- $scheme := include "gateway.https" . | empty | ternary "" ", scheme: HTTPS" -}}
{{- $secrets := include "gateway.secrets" . | fromJsonArray -}}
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
        checksum/settings: {{ include "gateway.checksum" . | quote }}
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
            httpGet: {path: /healthz, port: http{{ $scheme }}}
            periodSeconds: 2
            failureThreshold: 150
          livenessProbe:
            httpGet: {path: /healthz, port: http{{ $scheme }}}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http{{ $scheme }}}
            periodSeconds: 2
            timeoutSeconds: 5
          {{- if $delay }}
          lifecycle:
            preStop:
              exec: {command: [sleep, {{ $delay | quote }}]}
          {{- end }}
          resources:
            {{- include "gateway.resources" . | nindent 12 }}
          securityContext:
            {{- include "gateway.restricted" . | nindent 12 }}
          volumeMounts:
            - {name: settings, mountPath: /etc/gateway, readOnly: true}
            - {name: tmp, mountPath: /tmp}
            {{- /* Whole folders: the kubelet never updates a subPath. */}}
            {{- range $index, $name := $secrets }}
            - {name: gateway-secret-{{ $index }}, mountPath: /etc/gateway-secrets/{{ $name }}, readOnly: true}
            {{- end }}
            {{- with .Values.extraVolumeMounts }}
            {{- toYaml . | nindent 12 }}
            {{- end }}
      volumes:
        - name: settings
          configMap:
            name: {{ include "gateway.name" . }}
        - name: tmp
          emptyDir: {}
        {{- range $index, $name := $secrets }}
        - name: gateway-secret-{{ $index }}
          secret:
            secretName: {{ quote $name }}
        {{- end }}
        {{- with .Values.extraVolumes }}
        {{- toYaml . | nindent 8 }}
        {{- end }}
