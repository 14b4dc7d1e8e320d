# Ingress -> gateways -> TGI pods. The headless Service gives the gateways each pod's address,
# so that they choose the replica, and fail over, themselves.
apiVersion: networking.k8s.io/v1
kind: Ingress
metadata:
  name: gateway
  annotations:
    nginx.ingress.kubernetes.io/proxy-buffering: "off"
    nginx.ingress.kubernetes.io/proxy-read-timeout: "960"
    nginx.ingress.kubernetes.io/proxy-send-timeout: "960"
    nginx.ingress.kubernetes.io/proxy-body-size: 16m
spec:
  rules:
    - host: llm.example.com
      http:
        paths:
          - path: /
            pathType: Prefix
            backend:
              service:
                name: gateway
                port: {name: http}
---
apiVersion: v1
kind: Service
metadata:
  name: gateway
spec:
  selector: {app: gateway}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app: gateway}
  template:
    metadata:
      labels: {app: gateway}
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      enableServiceLinks: false
      automountServiceAccountToken: false
      # preStop 5 s, drain delay 5 s, drain timeout 25 s, and 5 s to exit.
      terminationGracePeriodSeconds: 40
      containers:
        - name: gateway
          image: generate-gateway:0.1.0  # not published: name your own build
          args: [serve, --backend, "dns+http://tgi:8080", --drain-delay, "5", --log-format, json]
          env:
            - name: GATEWAY_API_KEY
              valueFrom:
                secretKeyRef: {name: gateway, key: api-keys}
          ports:
            - {name: http, containerPort: 8000}
          livenessProbe:
            httpGet: {path: /healthz, port: http}
            timeoutSeconds: 5
            failureThreshold: 6
          readinessProbe:
            httpGet: {path: /readyz, port: http}
            periodSeconds: 2
            timeoutSeconds: 5
          lifecycle:
            preStop:
              exec: {command: [sleep, "5"]}
          resources:
            requests: {cpu: 500m, memory: 512Mi}
            # For each of --workers, allow --max-memory-bytes (512 MiB by default), the cache and 256 MiB.
            limits: {memory: 1Gi}
          securityContext:
            readOnlyRootFilesystem: true
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: tgi
spec:
  clusterIP: None
  selector: {app: tgi}
  ports:
    - {name: http, port: 8080, targetPort: http}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tgi
spec:
  replicas: 2
  selector:
    matchLabels: {app: tgi}
  template:
    metadata:
      labels: {app: tgi}
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      enableServiceLinks: false
      automountServiceAccountToken: false
      containers:
        - name: tgi
          # The images of 3.1.1 to 3.3 keep Python under /root, and so start only as root.
          image: ghcr.io/huggingface/text-generation-inference:3.0.1
          args: [--model-id, HuggingFaceTB/SmolLM2-1.7B-Instruct, --port, "8080"]
          # TGI saves its fast tokenizer in the working folder, and the image's own is root's.
          workingDir: /data
          env:
            - {name: HOME, value: /data}
            - {name: USER, value: tgi}
          ports:
            - {name: http, containerPort: 8080}
          readinessProbe:
            httpGet: {path: /health, port: http}
            timeoutSeconds: 5
          resources:
            limits: {nvidia.com/gpu: 1}
          securityContext:
            runAsUser: 1000
            allowPrivilegeEscalation: false
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: models, mountPath: /data}
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - {name: models, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
