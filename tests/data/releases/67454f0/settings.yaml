host: 0.0.0.0
port: 8001
workers: 2
models:
- backends:
  - http://one.test:8080
  - dns+http://two.test:8080
  name: main
  aliases:
  - gpt-4o
  dialect: tgi
  backend_token: token
  backend_model: acme/tiny
  tokenizer: acme/tiny
  chat_template: '{{ messages[0].content }}'
  family: hermes
  end_markers:
  - <end>
  context_length: 2048
  defaults:
    temperature: 0.5
    top_p: 0.9
    top_k: 40
    min_p: 0.1
    repetition_penalty: 1.1
    frequency_penalty: 0.1
    presence_penalty: 0.2
    max_tokens: 99
  on_empty: allow
  template_inputs: true
  cache: deterministic
  cache_ttl: 60
  connect_timeout: 1
  first_token_timeout: 2
  idle_timeout: 3
  total_timeout: 4
  retries: 1
  failover: false
  fallback: spare
  health_interval: 5
  health_timeout: 6
  max_in_flight: 7
  max_queue: 8
  queue_timeout: 9
  parallel_choices: 10
- name: spare
  backends:
  - http://three.test:8080
api_keys:
- plain-key
keys:
- name: team
  key: team-key
  models:
  - main
  requests_per_minute: 60
  tokens_per_minute: 600
- name: hashed
  key_sha256: abababababababababababababababababababababababababababababababab
cors_origins:
- https://app.test
redis: redis://redis.test:6379/1
redis_timeout: 0.25
cache_memory_bytes: 16777216
cache_entry_bytes: 4194304
log_format: json
playground: true
tracing: false
heartbeat: 10
upload_timeout: 30
drain_delay: 0
drain_timeout: 25
max_body_bytes: 16777216
max_json_depth: 128
max_json_items: 200000
max_n: 128
max_choices: 2048
max_stops: 64
max_stop_length: 1024
