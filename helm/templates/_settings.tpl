{{/* The settings file. It never goes through tpl, because chat templates hold braces too. */}}
{{- define "gateway.settings" -}}
{{- include "gateway.check" . -}}
{{- $settings := deepCopy .Values.settings -}}
{{- with .Values.backends }}{{ $_ := set $settings "backends" . }}{{ end -}}
{{- if .Values.redis.enabled -}}
{{- $_ := set $settings "redis" (printf "redis://%s-redis:6379" (include "gateway.name" .)) -}}
{{- end -}}
{{- with (.Values.tls).secretName -}}
{{- $_ := set $settings "tls_cert" (printf "/etc/gateway-secrets/%s/tls.crt" .) -}}
{{- $_ := set $settings "tls_key" (printf "/etc/gateway-secrets/%s/tls.key" .) -}}
{{- end -}}
{{ toYaml $settings }}
{{- /* YAML's end mark. The gateway does not reload a file that has lost it. */}}
{{- if .Values.liveReload }}
...
{{- end }}
{{ end }}

{{/* As JSON, the settings that a pod starts with: a variable wins over the file. */}}
{{- define "gateway.inForce" -}}
{{- $settings := include "gateway.settings" . | fromYaml -}}
{{- range .Values.extraEnv -}}
{{- if and (hasPrefix "GATEWAY_" .name) .value -}}
{{- $_ := set $settings (trimPrefix "GATEWAY_" .name | lower) .value -}}
{{- end -}}
{{- end -}}
{{- toJson $settings -}}
{{- end }}

{{/* Not empty if the pods serve HTTPS. */}}
{{- define "gateway.https" -}}
{{- if (include "gateway.inForce" . | fromJson).tls_cert }}true{{ end -}}
{{- end }}

{{/* Not empty if callers need a key. */}}
{{- define "gateway.keyed" -}}
{{- $settings := include "gateway.inForce" . | fromJson -}}
{{- if or (.Values.secretEnv).GATEWAY_API_KEY $settings.api_key $settings.api_keys $settings.keys }}true{{ end -}}
{{- end }}

{{/* The pods are replaced when this changes. The names are the gateway's NEEDS_RESTART. */}}
{{- define "gateway.checksum" -}}
{{- if .Values.liveReload -}}
{{- $settings := include "gateway.settings" . | fromYaml -}}
{{- $fixed := pick $settings "workers" "local" "redis" "redis_timeout" "cache_memory_bytes" "tracing" "log_format" -}}
{{- list $fixed (include "gateway.keyed" .) | toJson | sha256sum -}}
{{- else -}}
{{- include "gateway.settings" . | sha256sum -}}
{{- end -}}
{{- end }}

{{/* As a JSON list, the Secrets to mount. Sorted, so that a new order replaces no pod. */}}
{{- define "gateway.secrets" -}}
{{- append (.Values.secretFiles | default list) (.Values.tls).secretName | compact | uniq | sortAlpha | toJson -}}
{{- end }}

{{/* Each worker needs its budget, its cache and 256 MiB. Their supervisor needs 128 MiB. */}}
{{- define "gateway.resources" -}}
{{- $resources := deepCopy (.Values.resources | default dict) -}}
{{- if eq (toString ($resources.limits).memory) "auto" -}}
{{- $settings := include "gateway.inForce" . | fromJson -}}
{{- $workers := $settings.workers | int64 | default 1 -}}
{{- $budget := $settings.max_memory_bytes | int64 | default 536870912 -}}
{{- $cache := $settings.cache_memory_bytes | int64 | default 16777216 -}}
{{- $each := divf (add $budget $cache) 1048576 | ceil | add 256 -}}
{{- $all := mul $workers $each | add (ternary 128 0 (gt $workers 1)) -}}
{{- $_ := set $resources.limits "memory" (ternary (printf "%dMi" $all) "1Gi" (gt $all 1024)) -}}
{{- end -}}
{{- toYaml $resources -}}
{{- end }}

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
{{- if and (.Values.tls).secretName (or $settings.tls_cert $settings.tls_key) -}}
{{- fail "give the certificate once: in tls.secretName, or in settings.tls_cert and settings.tls_key" -}}
{{- end -}}
{{- $mounted := include "gateway.secrets" . | fromJsonArray -}}
{{- range regexFindAll "\"/etc/gateway-secrets/[^/\"]+" (toJson $settings) -1 -}}
{{- if not (has (base .) $mounted) -}}
{{- fail (printf "the settings name a file of the Secret %s: add it to secretFiles" (base .)) -}}
{{- end -}}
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
