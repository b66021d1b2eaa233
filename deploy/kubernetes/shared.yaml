# One Tiercel that all brokers of a cluster share, for an operator such as Strimzi
# that allows no sidecar container. The brokers set rsm.config.shared.disk=false
# and stream their segments to it over mutual TLS. docs/install.md says what to
# fill in, and gives the brokers' settings.
apiVersion: v1
kind: ConfigMap
metadata:
  name: tiercel-shared
data:
  tiercel.properties: |
    store.url=s3://my-bucket/my-cluster
    # With a wrong or expired key, stay up and report it. Deletes are then still recorded.
    store.check.required=false
    # Any pod can reach this port, so every client must show a certificate.
    listen=:7405
    tls.cert.file=/etc/tiercel-tls/tls.crt
    tls.key.file=/etc/tiercel-tls/tls.key
    tls.client.ca.file=/etc/tiercel-tls/ca.crt
    # These are the common names of the brokers' and the operators' certificates.
    auth.write.identities=kafka
    auth.admin.identities=tiercel-admin
    # The kubelet and Prometheus connect to the pod's address.
    metrics.listen=:9405
    logging.format=json
---
apiVersion: v1
kind: Service
metadata:
  name: tiercel
spec:
  selector: {app: tiercel}
  ports:
    - {name: grpc, port: 7405}
---
# This volume holds accepted deletes, the progress of copies, and altered settings.
apiVersion: v1
kind: PersistentVolumeClaim
metadata:
  name: tiercel-data
spec:
  accessModes: [ReadWriteOnce]
  resources:
    requests: {storage: 10Gi}
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: tiercel
spec:
  # Only one process can use a data directory, so the old pod stops before the new one starts.
  replicas: 1
  strategy: {type: Recreate}
  selector:
    matchLabels: {app: tiercel}
  template:
    metadata:
      labels: {app: tiercel}
    spec:
      # The Service would otherwise add TIERCEL_* variables, which are read as settings.
      enableServiceLinks: false
      # Keep this above twice shutdown.timeout.ms: once for calls, and once for the tails.
      terminationGracePeriodSeconds: 45
      securityContext:
        runAsNonRoot: true
        runAsUser: 65532
        runAsGroup: 65532
        fsGroup: 65532
        fsGroupChangePolicy: OnRootMismatch
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: tiercel
          image: registry.example.com/tiercel:latest
          args: [serve, --config, /etc/tiercel/tiercel.properties]
          env:
            # The image sets this variable, which would override data.dir in the file.
            - {name: TIERCEL_DATA_DIR, value: /var/lib/tiercel/data}
          envFrom:
            # For a pod without a role: AWS_ACCESS_KEY_ID, AWS_SECRET_ACCESS_KEY and AWS_REGION.
            - secretRef: {name: tiercel-store, optional: true}
          ports:
            - {name: grpc, containerPort: 7405}
            - {name: tiercel-metrics, containerPort: 9405}
          # The probes use HTTP, since a gRPC probe cannot use TLS. None depends on the store.
          startupProbe:
            httpGet: {path: /readyz, port: 9405}
            periodSeconds: 2
            timeoutSeconds: 5
            failureThreshold: 300
          readinessProbe:
            httpGet: {path: /readyz, port: 9405}
            timeoutSeconds: 5
          livenessProbe:
            httpGet: {path: /healthz, port: 9405}
            timeoutSeconds: 5
            failureThreshold: 6
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 1Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: tiercel-data, mountPath: /var/lib/tiercel}
            - {name: tiercel-config, mountPath: /etc/tiercel, readOnly: true}
            - {name: tiercel-tls, mountPath: /etc/tiercel-tls, readOnly: true}
            # verify and restore keep a temporary index here.
            - {name: tiercel-tmp, mountPath: /tmp}
      volumes:
        - name: tiercel-data
          persistentVolumeClaim: {claimName: tiercel-data}
        - name: tiercel-config
          configMap: {name: tiercel-shared}
        # tls.crt and tls.key are the server's. ca.crt is the authority of the clients' certificates.
        - name: tiercel-tls
          secret: {secretName: tiercel-tls}
        - name: tiercel-tmp
          emptyDir: {}
