# A one-node Kafka with Tiercel as a native sidecar (Kubernetes 1.29 or later),
# which starts before the broker and stops after it. docs/install.md says what
# to fill in, and what to carry over to a cluster of your own.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tiercel
data:
  tiercel.properties: |
    store.url=s3://my-bucket/my-cluster
    # The broker starts only after the sidecar has. So with a wrong or expired key,
    # the sidecar must stay up and report it.
    store.check.required=false
    segment.roots=/var/lib/kafka/data
    # Containers of a pod share loopback, and no other pod can reach it.
    listen=127.0.0.1:7405
    # The kubelet and Prometheus connect to the pod's address.
    metrics.listen=:9405
    logging.format=json
---
apiVersion: v1
kind: Service
metadata:
  name: kafka
spec:
  clusterIP: None
  # Clients can still reach the broker while its sidecar restarts.
  publishNotReadyAddresses: true
  selector: {app: kafka}
  ports:
    - {name: kafka, port: 9092}
    - {name: tiercel-metrics, port: 9405}
---
apiVersion: apps/v1
kind: StatefulSet
metadata:
  name: kafka
spec:
  serviceName: kafka
  replicas: 1
  selector:
    matchLabels: {app: kafka}
  template:
    metadata:
      labels: {app: kafka}
    spec:
      # A Service named tiercel would otherwise put TIERCEL_* variables in the pod.
      enableServiceLinks: false
      # This covers the broker's shutdown, and then the sidecar's shutdown.timeout.ms.
      terminationGracePeriodSeconds: 120
      securityContext:
        runAsNonRoot: true
        # This is the broker's user, so that the sidecar can read its files.
        runAsUser: 1000
        runAsGroup: 1000
        fsGroup: 1000
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      initContainers:
        - name: tiercel
          image: registry.example.com/tiercel:latest
          restartPolicy: Always
          args: [serve, --config, /etc/tiercel/tiercel.properties]
          env:
            # The image sets this variable, which would override data.dir in the file.
            - {name: TIERCEL_DATA_DIR, value: /var/lib/tiercel/data}
          envFrom:
            # For a pod without a role: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION.
            - secretRef: {name: tiercel-store, optional: true}
          ports:
            - {name: tiercel-metrics, containerPort: 9405}
          # The probes use HTTP, since a gRPC probe cannot reach loopback. Neither depends on the store.
          startupProbe:
            httpGet: {path: /readyz, port: 9405}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          livenessProbe:
            httpGet: {path: /healthz, port: 9405}
            timeoutSeconds: 5
            failureThreshold: 6
          # The pod is not Ready while this container restarts, even without a readinessProbe.
          resources:
            requests: {cpu: 250m, memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            # The path is the broker's own, since the plugin sends paths.
            - {name: kafka-data, mountPath: /var/lib/kafka/data, readOnly: true}
            - {name: tiercel-data, mountPath: /var/lib/tiercel}
            - {name: tiercel-config, mountPath: /etc/tiercel, readOnly: true}
            # verify and restore keep a temporary index here.
            - {name: tiercel-tmp, mountPath: /tmp}
      containers:
        - name: kafka
          # apache/kafka, with the plugin at /opt/tiercel/tiercel-kafka.jar.
          image: registry.example.com/kafka-with-tiercel:latest
          ports:
            - {name: kafka, containerPort: 9092}
          env:
            - {name: KAFKA_REMOTE_LOG_STORAGE_SYSTEM_ENABLE, value: "true"}
            - {name: KAFKA_REMOTE_LOG_STORAGE_MANAGER_CLASS_NAME, value: tiercel.kafka.TiercelRemoteStorageManager}
            - {name: KAFKA_REMOTE_LOG_STORAGE_MANAGER_CLASS_PATH, value: /opt/tiercel/tiercel-kafka.jar}
            - {name: KAFKA_RSM_CONFIG_ADDRESS, value: "127.0.0.1:7405"}
            - {name: KAFKA_REMOTE_LOG_METADATA_MANAGER_LISTENER_NAME, value: PLAINTEXT}
            - {name: KAFKA_REMOTE_FETCH_MAX_WAIT_MS, value: "5000"}
            # This is a subdirectory, since Kafka refuses the volume's lost+found.
            - {name: KAFKA_LOG_DIRS, value: /var/lib/kafka/data/logs}
            # The rest makes a cluster of one.
            - {name: KAFKA_NODE_ID, value: "0"}
            - {name: KAFKA_PROCESS_ROLES, value: "broker,controller"}
            - {name: KAFKA_LISTENERS, value: "PLAINTEXT://:9092,CONTROLLER://localhost:9093"}
            - {name: KAFKA_ADVERTISED_LISTENERS, value: "PLAINTEXT://kafka-0.kafka:9092"}
            - {name: KAFKA_CONTROLLER_LISTENER_NAMES, value: CONTROLLER}
            - {name: KAFKA_CONTROLLER_QUORUM_VOTERS, value: "0@localhost:9093"}
            - {name: KAFKA_OFFSETS_TOPIC_REPLICATION_FACTOR, value: "1"}
            - {name: KAFKA_TRANSACTION_STATE_LOG_REPLICATION_FACTOR, value: "1"}
            - {name: KAFKA_TRANSACTION_STATE_LOG_MIN_ISR, value: "1"}
            - {name: KAFKA_SHARE_COORDINATOR_STATE_TOPIC_REPLICATION_FACTOR, value: "1"}
            - {name: KAFKA_SHARE_COORDINATOR_STATE_TOPIC_MIN_ISR, value: "1"}
            - {name: KAFKA_RLMM_CONFIG_REMOTE_LOG_METADATA_TOPIC_REPLICATION_FACTOR, value: "1"}
            - {name: KAFKA_RLMM_CONFIG_REMOTE_LOG_METADATA_TOPIC_MIN_ISR, value: "1"}
          volumeMounts:
            - {name: kafka-data, mountPath: /var/lib/kafka/data}
      volumes:
        - name: tiercel-config
          configMap: {name: tiercel}
        - name: tiercel-tmp
          emptyDir: {}
  volumeClaimTemplates:
    - metadata: {name: kafka-data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 100Gi}
    # This volume holds accepted deletes, the progress of copies, and altered settings.
    - metadata: {name: tiercel-data}
      spec:
        accessModes: [ReadWriteOnce]
        resources:
          requests: {storage: 10Gi}
