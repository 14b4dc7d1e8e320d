# URLs of the replicas of one model. dns+http://name:port stands for every pod of a headless Service.
backends: []

# The gateway's settings file, as it is. Give `models` here in place of `backends` for several
# models. It is kept in a ConfigMap, so write a secret as ${NAME} and list NAME under secretEnv.
settings:
  log_format: json
  # These two also set the preStop delay and the grace period.
  drain_delay: 5
  drain_timeout: 25

# Variables read from existing Secrets. A pod does not start while one is missing.
secretEnv: {}
#  GATEWAY_API_KEY: {name: gateway, key: api-keys}  # comma-separated
#  GATEWAY_BACKEND_TOKEN: {name: gateway, key: backend-token}
#  GATEWAY_REDIS: {name: gateway, key: redis-url}
#  HF_TOKEN: {name: hugging-face, key: token}

# No image is published. Build the Dockerfile, and name here where you pushed it.
image:
  repository: generate-gateway
  tag: ""  # by default, the chart's appVersion
  pullPolicy: IfNotPresent
imagePullSecrets: []

replicaCount: 2

resources:
  requests: {cpu: 500m, memory: 512Mi}
  limits: {memory: 1Gi}

# A small Redis without persistence, for this release alone. For your own Redis leave it off, and
# set settings.redis or secretEnv.GATEWAY_REDIS.
redis:
  enabled: false
  image: redis:8.2-alpine
  maxMemoryMiB: 256

service:
  type: ClusterIP
  port: 8000
  annotations: {}

ingress:
  enabled: false
  className: ""
  host: ""
  tlsSecretName: ""
  annotations: {}  # over those for ingress-nginx, which the chart derives from the settings

autoscaling:
  enabled: false
  minReplicas: 2
  maxReplicas: 10
  targetCPUUtilizationPercentage: 70

podDisruptionBudget:
  enabled: true

serviceMonitor:
  enabled: false
  labels: {}

networkPolicy:
  enabled: false
  # Who may call the gateway, as NetworkPolicy peers. Name the ingress controller and Prometheus too.
  from:
    - podSelector: {}  # every pod of this namespace

# Passed to the gateway's pods, in Kubernetes' own forms.
extraEnv: []
extraVolumes: []
extraVolumeMounts: []
podAnnotations: {}
podLabels: {}
nodeSelector: {}
tolerations: []
affinity: {}
