# A gateway in each TGI pod. TGI listens on loopback, so every request passes the gateway.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: model
spec:
  replicas: 1
  selector:
    matchLabels: {app: model}
  template:
    metadata:
      labels: {app: model}
    spec:
      securityContext:
        runAsNonRoot: true
        seccompProfile: {type: RuntimeDefault}
      enableServiceLinks: false
      automountServiceAccountToken: false
      # preStop 5 s, drain delay 5 s, drain timeout 25 s, and 5 s to exit.
      terminationGracePeriodSeconds: 40
      initContainers:
        - name: tgi
          # The images of 3.1.1 to 3.3 keep Python under /root, and so start only as root.
          image: ghcr.io/huggingface/text-generation-inference:3.0.1
          args: [--model-id, HuggingFaceTB/SmolLM2-1.7B-Instruct, --hostname, 127.0.0.1, --port, "8080"]
          # TGI saves its fast tokenizer in the working folder, and the image's own is root's.
          workingDir: /data
          env:
            - {name: HOME, value: /data}
            - {name: USER, value: tgi}
          # As a sidecar container (Kubernetes 1.29), it stops only after the gateway has drained.
          restartPolicy: Always
          # The gateway stays ready through an outage, so this takes the pod out of the Service.
          readinessProbe:
            exec: {command: [curl, -fsS, "http://127.0.0.1:8080/health"]}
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
      containers:
        - name: gateway
          image: generate-gateway:0.1.0  # not published: name your own build
          args: [serve, --backend, "http://127.0.0.1:8080", --drain-delay, "5", --log-format, json]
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
        - {name: models, emptyDir: {}}
        - {name: shm, emptyDir: {medium: Memory, sizeLimit: 1Gi}}
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: model
spec:
  selector: {app: model}
  ports:
    - {name: http, port: 8000, targetPort: http}
