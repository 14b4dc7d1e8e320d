groups:
  - name: gateway
    rules:
      - alert: GatewayNoHealthyReplica
        expr: gateway_replicas{state="healthy"} == 0
        for: 2m
        labels: {severity: critical}
        annotations:
          # A model without a name in the settings has no label until its backend first answers.
          summary: '{{ $labels.instance }} has no healthy replica of {{ or $labels.model "the model" }}'
          description: The gateway's log names each backend that it waits for, and why.

      - alert: GatewayBackendErrors
        expr: |
          sum by (namespace, job, model) (rate(gateway_errors_total{code=~"backend_.*"}[10m]))
          /
          sum by (namespace, job, model) (rate(gateway_requests_total{route!~"/healthz|/readyz|/metrics"}[10m]))
          > 0.05
        for: 5m
        labels: {severity: critical}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests to {{ or $labels.model "the model" }} fail in the backend'
          description: The detail field of the gateway's request log has the cause.

      - alert: GatewayNaNOutput
        expr: |
          sum by (namespace, job, model) (rate(gateway_errors_total{code="nan_output"}[10m]))
          /
          sum by (namespace, job, model) (rate(gateway_requests_total{route!~"/healthz|/readyz|/metrics"}[10m]))
          > 0.01
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests to {{ or $labels.model "the model" }} end in NaN output'
          description: Check the backend's dtype and quantisation, and the callers' sampling values.

      - alert: GatewayFormatFailures
        expr: |
          sum by (namespace, job, model) (rate(gateway_errors_total{code="format_violation"}[10m]))
          /
          sum by (namespace, job, model) (rate(gateway_requests_total{route!~"/healthz|/readyz|/metrics"}[10m]))
          > 0.05
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $value | humanizePercentage }} of requests to {{ or $labels.model "the model" }} miss their format'
          description: Check that the backend has grammars on, and that token limits leave room.

      - alert: GatewayRedisAway
        expr: gateway_redis_up == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} cannot reach Redis'
          description: Requests are still answered, without the cache or shared rate limits.

      - alert: GatewayReloadRejected
        expr: gateway_last_reload_successful == 0
        for: 5m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} has rejected its new settings'
          description: It serves the previous ones, and may not start again. Its log and /status say why.

      - alert: GatewayLogLinesDropped
        expr: increase(gateway_log_lines_dropped_total[10m]) > 0
        for: 1m
        labels: {severity: warning}
        annotations:
          summary: '{{ $labels.instance }} drops lines of its {{ $labels.stream }}'
          description: Requests are still answered. Check the log's reader and its disk.
