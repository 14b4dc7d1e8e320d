# Every part of the chart turned on, and every value away from its default.
backends: ["dns+http://tgi:8080", "http://spare:8080"]
settings: {drain_delay: 2.5, drain_timeout: 120, total_timeout: 1800, max_body_bytes: 64000000}
liveReload: true
secretFiles: [gateway, backends.example.com]
tls: {secretName: pod-certificate}
secretEnv:
  GATEWAY_API_KEY: {name: gateway, key: api-keys}
  GATEWAY_BACKEND_TOKEN: {name: gateway, key: backend-token}
  HF_TOKEN: {name: hugging-face, key: token}
image: {repository: registry.example.com/gateway, tag: "1.10", pullPolicy: Always}
imagePullSecrets: [{name: registry}]
replicaCount: 3
resources: {requests: {cpu: 1}}
redis: {enabled: true, image: "valkey/valkey:8", maxMemoryMiB: 64}
service: {type: NodePort, port: 80, annotations: {example.com/service: "true"}}
ingress:
  enabled: true
  className: nginx
  host: "*.example.com"
  tlsSecretName: certificate
  annotations: {nginx.ingress.kubernetes.io/proxy-send-timeout: "30"}
autoscaling: {enabled: true, minReplicas: 3, maxReplicas: 30, targetCPUUtilizationPercentage: 50}
podDisruptionBudget: {enabled: true}
serviceMonitor: {enabled: true, labels: {release: prometheus}, tlsConfig: {serverName: llm}}
networkPolicy:
  enabled: true
  from: [{namespaceSelector: {matchLabels: {kubernetes.io/metadata.name: monitoring}}}]
extraEnv: [{name: HF_HUB_OFFLINE, value: "1"}]
extraVolumes: [{name: tokenizer, persistentVolumeClaim: {claimName: tokenizer}}]
extraVolumeMounts: [{name: tokenizer, mountPath: /tokenizer, readOnly: true}]
podAnnotations: {example.com/pod: "1"}
podLabels: {team: "42"}
nodeSelector: {kubernetes.io/os: linux}
tolerations: [{key: spot, operator: Exists}]
affinity:
  podAntiAffinity:
    requiredDuringSchedulingIgnoredDuringExecution:
      - {topologyKey: kubernetes.io/hostname, labelSelector: {matchLabels: {team: "42"}}}
