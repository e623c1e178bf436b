# One node of 8 GPUs. Set `image` to your build of launch/Dockerfile, and then:
#   kubectl create secret generic dsv4jax --from-literal=api-key=...
#   kubectl apply --filename launch/kubernetes.yaml
apiVersion: v1
kind: Service
metadata:
  name: dsv4jax
spec:
  selector:
    app: dsv4jax
  ports:
    - name: http
      port: 8000
      targetPort: http
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: dsv4jax
spec:
  serviceName: dsv4jax
  replicas: 1 # each is a whole server
  podManagementPolicy: Parallel
  selector:
    matchLabels:
      app: dsv4jax
  template:
    metadata:
      labels:
        app: dsv4jax
    spec:
      terminationGracePeriodSeconds: 60 # more than the server's drain
      securityContext:
        runAsNonRoot: true
        fsGroup: 1000
      containers:
        - name: server
          image: dsv4jax
          args: ["--model", "deepseek-ai/DeepSeek-V4-Flash", "--mesh", "8", "--drain_timeout_s", "45"]
          env:
            - name: DSV4JAX_API_KEY
              valueFrom:
                secretKeyRef:
                  name: dsv4jax
                  key: api-key
          ports:
            - name: http
              containerPort: 8000
          resources:
            requests:
              cpu: "16"
              memory: 64Gi
            limits:
              nvidia.com/gpu: 8
          # The first start downloads the checkpoint and compiles.
          startupProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            failureThreshold: 720
          readinessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 5
            timeoutSeconds: 5
          # After a failed step the process stays up, and this restarts it.
          livenessProbe:
            httpGet: {path: /health, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 6
          volumeMounts:
            - name: cache
              mountPath: /home/dsv4jax/.cache
            - name: shared-memory
              mountPath: /dev/shm
      volumes:
        - name: shared-memory # for NCCL
          emptyDir:
            medium: Memory
            sizeLimit: 16Gi
  volumeClaimTemplates:
    - metadata:
        name: cache # the checkpoint, and the compiled programs
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests:
            storage: 250Gi
