# MinIO, a bucket and a sidecar, for trying Tiercel on one machine:
#   docker compose -f integration/docker-compose.yml up --build --wait
# The sidecar has no authentication, so every port is published on loopback only.
name: tiercel

x-minio: &minio
  image: ${MINIO_IMAGE:-quay.io/minio/minio:RELEASE.2025-09-07T16-13-09Z}
  environment:
    MINIO_ROOT_USER: &access-key ${MINIO_ROOT_USER:-tiercel}
    MINIO_ROOT_PASSWORD: &secret-key ${MINIO_ROOT_PASSWORD:-tiercel-secret}
    MINIO_BROWSER: "off"
    MINIO_UPDATE: "off"
    MINIO_API_DELETE_CLEANUP_INTERVAL: 2s

services:
  minio:
    <<: *minio
    command: [server, /data]
    ports: ["127.0.0.1:${MINIO_PORT:-9000}:9000"]
    volumes: [minio:/data]
    healthcheck:
      test: [CMD, mc, ready, local]
      interval: 2s
      timeout: 5s
      retries: 30

  bucket:
    <<: *minio
    depends_on:
      minio: {condition: service_healthy}
    entrypoint:
      - sh
      - -c
      - mc alias set store http://minio:9000 "$$MINIO_ROOT_USER" "$$MINIO_ROOT_PASSWORD" && mc mb --ignore-existing store/tiercel

  tiercel:
    build: ..
    depends_on:
      bucket: {condition: service_completed_successfully}
    environment:
      TIERCEL_STORE_URL: s3://tiercel/cluster-1
      TIERCEL_STORE_ENDPOINT: http://minio:9000
      TIERCEL_LISTEN: 0.0.0.0:7405
      TIERCEL_LISTEN_INSECURE: "true"
      TIERCEL_DATA_DIR: /var/lib/tiercel
      AWS_ACCESS_KEY_ID: *access-key
      AWS_SECRET_ACCESS_KEY: *secret-key
      AWS_EC2_METADATA_DISABLED: "true"
    ports: ["127.0.0.1:${SIDECAR_PORT:-7405}:7405"]
    volumes: [tiercel:/var/lib/tiercel]

volumes:
  minio:
  tiercel:
