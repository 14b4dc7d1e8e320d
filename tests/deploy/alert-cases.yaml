# For `promtool test rules`. A check without exp_alerts expects silence.
rule_files: [../../deploy/prometheus/alerts.yaml]
evaluation_interval: 1m
tests:
  - name: a short outage of the backend, then a long one
    interval: 1m
    input_series:
      - series: 'gateway_replicas{instance="a", model="m", state="healthy"}'
        values: 1 0 0 1 0 0 0 0 2
      - series: 'gateway_replicas{instance="a", model="m", state="unhealthy"}'
        values: 0 1 1 0 1 1 1 1 0
    alert_rule_test:
      - {alertname: GatewayNoHealthyReplica, eval_time: 2m}
      - {alertname: GatewayNoHealthyReplica, eval_time: 5m}
      - alertname: GatewayNoHealthyReplica
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, model: m, state: healthy, severity: critical}
            exp_annotations:
              summary: a has no healthy replica of m
              description: The gateway's log names each backend that it waits for, and why.
      - {alertname: GatewayNoHealthyReplica, eval_time: 8m}

  - name: a backend that has never answered
    interval: 1m
    input_series:
      - series: 'gateway_replicas{instance="a", state="healthy"}'
        values: 0x5
    alert_rule_test:
      - alertname: GatewayNoHealthyReplica
        eval_time: 2m
        exp_alerts:
          - exp_labels: {instance: a, state: healthy, severity: critical}
            exp_annotations:
              summary: a has no healthy replica of the model
              description: The gateway's log names each backend that it waits for, and why.

  - name: one of two gateways loses Redis
    interval: 1m
    input_series:
      - series: 'gateway_redis_up{instance="a"}'
        values: 1 0 0 0 0 0 0 1
      - series: 'gateway_redis_up{instance="b"}'
        values: 1x7
    alert_rule_test:
      - {alertname: GatewayRedisAway, eval_time: 5m}
      - alertname: GatewayRedisAway
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: a cannot reach Redis
              description: Requests are still answered, without the cache or shared rate limits.
      - {alertname: GatewayRedisAway, eval_time: 7m}

  - name: backend_timeout in 6% of one model's requests and 4% of another's, for 20 minutes
    interval: 1m
    input_series:
      - series: 'gateway_requests_total{model="m", route="/generate"}'
        values: 0+1000x40
      - series: 'gateway_requests_total{model="other", route="/generate"}'
        values: 0+1000x40
      - series: 'gateway_errors_total{model="m", code="backend_timeout"}'
        values: 0+60x20 1200x19
      - series: 'gateway_errors_total{model="other", code="backend_timeout"}'
        values: 0+40x40
      - series: 'gateway_errors_total{model="other", code="invalid_request"}'
        values: 0+500x40
    alert_rule_test:
      - {alertname: GatewayBackendErrors, eval_time: 4m}
      - alertname: GatewayBackendErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: m, severity: critical}
            exp_annotations:
              summary: 6% of requests to m fail in the backend
              description: The detail field of the gateway's request log has the cause.
      - {alertname: GatewayBackendErrors, eval_time: 35m}

  - name: nan_output in 2% of one model's requests and 0.5% of another's, for 20 minutes
    interval: 1m
    input_series:
      - series: 'gateway_requests_total{model="m", route="/generate"}'
        values: 0+1000x40
      - series: 'gateway_requests_total{model="other", route="/generate"}'
        values: 0+1000x40
      - series: 'gateway_errors_total{model="m", code="nan_output"}'
        values: 0+20x20 400x19
      - series: 'gateway_errors_total{model="other", code="nan_output"}'
        values: 0+5x40
      - series: 'gateway_errors_total{model="other", code="invalid_request"}'
        values: 0+500x40
    alert_rule_test:
      - {alertname: GatewayNaNOutput, eval_time: 4m}
      - alertname: GatewayNaNOutput
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: 2% of requests to m end in NaN output
              description: Check the backend's dtype and quantisation, and the callers' sampling values.
      - {alertname: GatewayNaNOutput, eval_time: 35m}

  - name: format_violation in 6% of one model's requests and 4% of another's, for 20 minutes
    interval: 1m
    input_series:
      - series: 'gateway_requests_total{model="m", route="/generate"}'
        values: 0+1000x40
      - series: 'gateway_requests_total{model="other", route="/generate"}'
        values: 0+1000x40
      - series: 'gateway_errors_total{model="m", code="format_violation"}'
        values: 0+60x20 1200x19
      - series: 'gateway_errors_total{model="other", code="format_violation"}'
        values: 0+40x40
      - series: 'gateway_errors_total{model="other", code="invalid_request"}'
        values: 0+500x40
    alert_rule_test:
      - {alertname: GatewayFormatFailures, eval_time: 4m}
      - alertname: GatewayFormatFailures
        eval_time: 15m
        exp_alerts:
          - exp_labels: {model: m, severity: warning}
            exp_annotations:
              summary: 6% of requests to m miss their format
              description: Check that the backend has grammars on, and that token limits leave room.
      - {alertname: GatewayFormatFailures, eval_time: 35m}

  - name: probes do not dilute the errors of a model that has no name yet
    interval: 1m
    input_series:
      - series: 'gateway_requests_total{route="/generate"}'
        values: 0+1x20
      - series: 'gateway_requests_total{route="/readyz"}'
        values: 0+100x20
      - series: 'gateway_errors_total{code="backend_unavailable"}'
        values: 0+1x20
    alert_rule_test:
      - alertname: GatewayBackendErrors
        eval_time: 15m
        exp_alerts:
          - exp_labels: {severity: critical}
            exp_annotations:
              summary: 100% of requests to the model fail in the backend
              description: The detail field of the gateway's request log has the cause.

  - name: wrong settings that are mended at once, then some that stay
    interval: 1m
    input_series:
      - series: 'gateway_last_reload_successful{instance="a"}'
        values: 1 0 0 1 0x9 1
    alert_rule_test:
      - {alertname: GatewayReloadRejected, eval_time: 8m}
      - alertname: GatewayReloadRejected
        eval_time: 9m
        exp_alerts:
          - exp_labels: {instance: a, severity: warning}
            exp_annotations:
              summary: a has rejected its new settings
              description: It serves the previous ones, and may not start again. Its log and /status say why.
      - {alertname: GatewayReloadRejected, eval_time: 14m}

  - name: the log's reader stalls once
    interval: 1m
    input_series:
      - series: 'gateway_log_lines_dropped_total{instance="a", stream="stdout"}'
        values: 0x4 70x20
      - series: 'gateway_log_lines_dropped_total{instance="a", stream="stderr"}'
        values: 0x25
    alert_rule_test:
      - {alertname: GatewayLogLinesDropped, eval_time: 4m}
      - alertname: GatewayLogLinesDropped
        eval_time: 6m
        exp_alerts:
          - exp_labels: {instance: a, stream: stdout, severity: warning}
            exp_annotations:
              summary: a drops lines of its stdout
              description: Requests are still answered. Check the log's reader and its disk.
      - {alertname: GatewayLogLinesDropped, eval_time: 16m}
