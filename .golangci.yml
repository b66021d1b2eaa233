version: "2"
run:
  allow-parallel-runners: true
linters:
  enable: [bodyclose, depguard, errorlint, misspell, nilerr, nolintlint, revive, unconvert]
  settings:
    misspell:
      mode: restricted
    nolintlint:
      require-explanation: true
      require-specific: true
    # `make lint` also checks the order of all imports against docs/architecture.md.
    depguard:
      rules:
        localog:
          files: ["**/localog/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/tiercel/tiercel/localog
            - github.com/tiercel/tiercel/internal/kafkafile
            - github.com/tiercel/tiercel/internal/vfs
          deny:
            - {pkg: github.com/tiercel/tiercel, desc: localog stands alone}
            - {pkg: google.golang.org, desc: localog imports no gRPC or protobuf}
            - {pkg: github.com/aws, desc: localog imports no S3}
            - {pkg: github.com/minio, desc: localog imports no S3}
        protocols:
          files: ["**/internal/{grpcapi,kafkaapi}/**"]
          deny:
            - {pkg: github.com/tiercel/tiercel/internal/grpcapi, desc: neither protocol imports the other}
            - {pkg: github.com/tiercel/tiercel/internal/kafkaapi, desc: neither protocol imports the other}
        wire-format:
          files: ["**/internal/**", "!**/internal/{kafkaapi,cluster,testenv}/**", "!$test"]
          list-mode: lax
          allow:
            - github.com/twmb/franz-go/pkg/kbin # integers and strings, with no requests
          deny:
            - {pkg: github.com/twmb/franz-go, desc: only kafkaapi and cluster know Kafka's wire format}
        pure-decisions:
          files: ["**/internal/hosted/logstate/**", "!$test"]
          deny:
            - {pkg: context, desc: logstate does no I/O}
            - {pkg: os, desc: logstate does no I/O}
            - {pkg: github.com/tiercel/tiercel/store, desc: logstate does no I/O}
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
