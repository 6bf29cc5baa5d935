# One server on two pods of eight GPUs. This has never been applied to a cluster. See docs/deployment.md.
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: tinsmith
spec:
  replicas: 2
  serviceName: tinsmith-ranks
  podManagementPolicy: Parallel
  selector:
    matchLabels: {app: tinsmith}
  template:
    metadata:
      labels: {app: tinsmith}
    spec:
      terminationGracePeriodSeconds: 60
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, fsGroup: 1000}
      containers:
        - name: tinsmith
          image: tinsmith:0.1.0 # Where you pushed the image.
          command: [bash, -c]
          args:
            - |
              set -eu
              pod=${HOSTNAME##*-}
              ranks=$((PODS * GPUS_PER_POD))
              first_pod=tinsmith-0.tinsmith-ranks
              until getent hosts "$first_pod"; do sleep 1; done

              for ((rank = pod * GPUS_PER_POD; rank < (pod + 1) * GPUS_PER_POD; rank++)); do
                if ((rank == 0)); then
                  tinsmith serve --base-model "$BASE_MODEL" \
                    --host 0.0.0.0 --api-keys /keys/keys.json --state-dir /data/state --backend-config \
                    "{\"fully_sharded_data_parallel_size\": $ranks, \"coordinator_address\": \"$first_pod:7777\"}" &
                else
                  tinsmith worker --coordinator-address "$first_pod:7777" --num-processes "$ranks" --process-id "$rank" &
                fi
              done

              # If one process ends, or the pod is stopped, all end. Kubernetes then starts the container again.
              trap 'kill $(jobs -p) 2>/dev/null || true; wait' EXIT
              trap 'exit 0' TERM
              wait -n
          env:
            - {name: BASE_MODEL, value: Qwen/Qwen3-8B}
            - {name: PODS, value: "2"} # As replicas.
            - {name: GPUS_PER_POD, value: "8"} # As the limit below.
            - name: TINSMITH_CLUSTER_SECRET
              valueFrom:
                secretKeyRef: {name: tinsmith-cluster, key: secret}
          ports:
            - {name: http, containerPort: 8000}
          resources:
            limits: {nvidia.com/gpu: 8}
          volumeMounts:
            - {name: data, mountPath: /data}
            - {name: keys, mountPath: /keys, readOnly: true}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - name: keys
          secret: {secretName: tinsmith-keys}
        - name: shared-memory
          emptyDir: {medium: Memory}
  # Each pod keeps its copy of the base model here, and the first also the state and the checkpoints.
  volumeClaimTemplates:
    - metadata:
        name: data
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 500Gi}
---
# Gives each pod a name that the others can resolve.
apiVersion: v1
kind: Service
metadata:
  name: tinsmith-ranks
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector: {app: tinsmith}
---
# For clients. It needs no readiness probe, as requests wait while the model loads.
apiVersion: v1
kind: Service
metadata:
  name: tinsmith
spec:
  selector: {statefulset.kubernetes.io/pod-name: tinsmith-0}
  ports:
    - {name: http, port: 8000, targetPort: http}
---
# The ranks' collectives have no authentication, so other pods reach only the HTTP port.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: tinsmith
spec:
  podSelector:
    matchLabels: {app: tinsmith}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector:
            matchLabels: {app: tinsmith}
    - ports:
        - port: 8000
