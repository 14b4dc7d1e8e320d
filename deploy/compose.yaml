# TGI on an NVIDIA GPU, the gateway, Redis, Prometheus and Grafana. Ports open on loopback only.
name: generate-gateway

services:
  tgi:
    image: ghcr.io/huggingface/text-generation-inference:3.3.5
    command: [--model-id, "${MODEL:-HuggingFaceTB/SmolLM2-1.7B-Instruct}", --port, "8080"]
    environment: [HF_TOKEN]
    shm_size: 1g
    volumes: ["models:/data"]
    deploy:
      resources:
        reservations:
          devices:
            - {driver: nvidia, count: all, capabilities: [gpu]}

  gateway:
    build: ..
    command: [serve, --backend, "http://tgi:8080", --redis, "redis://redis:6379"]
    environment: [GATEWAY_API_KEY, HF_TOKEN]
    ports: ["127.0.0.1:8000:8000"]
    # It can start before them. This makes it stop first, so that running answers can finish.
    depends_on: [tgi, redis]
    stop_grace_period: 30s
    # For each of --workers, allow --max-memory-bytes (512 MiB by default) and 256 MiB.
    mem_limit: 1g
    read_only: true
    tmpfs: [/tmp]
    cap_drop: [ALL]
    security_opt: ["no-new-privileges:true"]

  redis:
    image: redis:8.2-alpine
    command: [--save, "", --maxmemory, 256mb, --maxmemory-policy, allkeys-lru]

  prometheus:
    image: prom/prometheus:v3.5.0
    volumes: ["./prometheus:/etc/prometheus:ro"]
    ports: ["127.0.0.1:9090:9090"]

  grafana:
    image: grafana/grafana:12.1.0
    environment:
      GF_AUTH_ANONYMOUS_ENABLED: "true"
      GF_DASHBOARDS_DEFAULT_HOME_DASHBOARD_PATH: /etc/grafana/dashboard.json
    volumes:
      - ./grafana/dashboard.json:/etc/grafana/dashboard.json:ro
      - ./grafana/datasource.yaml:/etc/grafana/provisioning/datasources/prometheus.yaml:ro
    ports: ["127.0.0.1:3000:3000"]

volumes:
  models:
