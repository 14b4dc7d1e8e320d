# URLs of the replicas of one model. dns+http://name:port stands for every pod of a headless Service.
backends: []

# The gateway's settings file, as it is. Give `models` here in place of `backends` for several
# models. It is kept in a ConfigMap, so write a secret as ${NAME} and list NAME under secretEnv.
settings:
  log_format: json
  # These two also set the preStop delay and the grace period.
  drain_delay: 5
  drain_timeout: 25

# Let running pods take up a change of settings. One that needs a restart still replaces them.
liveReload: false

# Names of existing Secrets, each mounted as /etc/gateway-secrets/NAME/, with a file for each entry.
# They are for key_file, backend_ca, backend_cert and backend_key.
secretFiles: []

# Serve HTTPS from the pods, with the tls.crt and tls.key of this Secret.
tls:
  secretName: ""

# Variables read from existing Secrets, once, at a pod's start. It waits while one is missing.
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
  # auto follows from settings.max_memory_bytes and settings.workers, and is 1Gi at their defaults.
  limits: {memory: auto}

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
  tlsConfig: {}  # if the pods serve HTTPS. By default, their certificate is not checked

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
