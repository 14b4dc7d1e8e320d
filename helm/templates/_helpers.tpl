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

{{/* The settings file. It never goes through tpl, because chat templates hold braces too. */}}
{{- define "gateway.settings" -}}
{{- include "gateway.check" . -}}
{{- $settings := deepCopy .Values.settings -}}
{{- with .Values.backends }}{{ $_ := set $settings "backends" . }}{{ end -}}
{{- if .Values.redis.enabled -}}
{{- $_ := set $settings "redis" (printf "redis://%s-redis:6379" (include "gateway.name" .)) -}}
{{- end -}}
{{ toYaml $settings }}
{{ end }}

{{/* Mistakes that values.schema.json cannot put in plain words. */}}
{{- define "gateway.check" -}}
{{- $settings := .Values.settings -}}
{{- $own := or $settings.backends $settings.backend $settings.models -}}
{{- if not (or .Values.backends $own) -}}
{{- fail "set backends, as in --set 'backends={http://tgi:8080}', or settings.models" -}}
{{- else if and .Values.backends $own -}}
{{- fail "give the backends once: in backends, or in settings" -}}
{{- end -}}
{{- if or $settings.host $settings.port -}}
{{- fail "the pods listen on port 8000 of every address: remove settings.host and settings.port, and use service.port" -}}
{{- end -}}
{{- if and .Values.redis.enabled (or $settings.redis .Values.secretEnv.GATEWAY_REDIS) -}}
{{- fail "redis.enabled runs a Redis of its own: turn it off to use settings.redis or GATEWAY_REDIS" -}}
{{- end -}}
{{- /* The gateway only warns of an unknown variable, so a misspelt one would leave it open. */ -}}
{{- $secrets := list "GATEWAY_API_KEY" "GATEWAY_BACKEND_TOKEN" "GATEWAY_REDIS" -}}
{{- range $name, $_ := .Values.secretEnv -}}
{{- $used := contains (printf "${%s}" $name) (toJson $settings) -}}
{{- if and (hasPrefix "GATEWAY" (upper $name)) (not (or $used (has $name $secrets))) -}}
{{- fail (printf "nothing reads secretEnv.%s: use one of %s" $name (join ", " $secrets)) -}}
{{- end -}}
{{- end -}}
{{- end }}
