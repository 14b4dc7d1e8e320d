{{/* Short enough for a suffix to fit in a Service's 63 characters, and starting with a letter. */}}
{{- define "gateway.name" -}}
{{- $name := .Release.Name | replace "." "-" -}}
{{- if regexMatch "^[0-9]" $name }}{{ $name = printf "gateway-%s" $name }}{{ end -}}
{{- if not (contains "gateway" $name) }}{{ $name = printf "%s-gateway" $name }}{{ end -}}
{{- $name | trunc 57 | trimSuffix "-" -}}
{{- end }}

{{/* Both take (list $ COMPONENT). */}}
{{- define "gateway.selector" -}}
{{- $root := first . -}}
app.kubernetes.io/name: {{ $root.Chart.Name }}
app.kubernetes.io/instance: {{ $root.Release.Name | quote }}
app.kubernetes.io/component: {{ last . }}
{{- end }}

{{- define "gateway.labels" -}}
{{- $root := first . -}}
{{ include "gateway.selector" . }}
app.kubernetes.io/version: {{ $root.Chart.AppVersion | quote }}
app.kubernetes.io/managed-by: {{ $root.Release.Service }}
{{- end }}

{{- define "gateway.metadata" -}}
{{- $root := first . -}}
name: {{ include "gateway.name" $root }}{{ if ne (last .) "gateway" }}-{{ last . }}{{ end }}
namespace: {{ $root.Release.Namespace | quote }}
labels:
  {{- include "gateway.labels" . | nindent 2 }}
{{- end }}

{{- define "gateway.image" -}}
image: {{ printf "%s:%s" .Values.image.repository (.Values.image.tag | default .Chart.AppVersion) | quote }}
imagePullPolicy: {{ .Values.image.pullPolicy }}
{{- end }}

{{/* What every pod of the release has. */}}
{{- define "gateway.pod" -}}
# A Service named gateway would otherwise set GATEWAY_PORT and its like.
enableServiceLinks: false
automountServiceAccountToken: false
{{- range $field := list "imagePullSecrets" "nodeSelector" "tolerations" }}
{{- with get $.Values $field }}
{{ dict $field . | toYaml }}
{{- end }}
{{- end }}
{{- end }}

{{- define "gateway.restricted" -}}
runAsNonRoot: true
readOnlyRootFilesystem: true
allowPrivilegeEscalation: false
capabilities: {drop: [ALL]}
seccompProfile: {type: RuntimeDefault}
{{- end }}
