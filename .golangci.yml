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
    # Imports run cmd, server, fetch, hosted, repair, remote, cache, segment, bucket, store.
    depguard:
      rules:
        localog:
          files: ["**/localog/**", "!$test"]
          list-mode: lax
          allow: [github.com/tiercel/tiercel/localog, github.com/tiercel/tiercel/internal/vfs]
          deny:
            - {pkg: github.com/tiercel/tiercel, desc: localog stands alone}
            - {pkg: google.golang.org, desc: localog imports no gRPC or protobuf}
            - {pkg: github.com/aws, desc: localog imports no S3}
            - {pkg: github.com/minio, desc: localog imports no S3}
        leaves:
          files: ["**/localog/batch/**", "**/internal/limit/**", "**/internal/errkind/**", "**/internal/ids/**", "!$test"]
          list-mode: lax
          allow: [github.com/tiercel/tiercel/internal/errkind, github.com/tiercel/tiercel/proto]
          deny:
            - {pkg: github.com/tiercel/tiercel, desc: this package is a leaf}
        below-server:
          files: ["**/internal/**", "**/store/**", "**/metadata/**", "!$test"]
          deny:
            - {pkg: github.com/tiercel/tiercel/server, desc: nothing calls upward}
        below-fetch:
          files: ["**/internal/**", "**/store/**", "**/metadata/**", "!$test"]
          deny:
            - {pkg: github.com/tiercel/tiercel/internal/fetch, desc: nothing calls upward}
        below-hosted:
          files: ["**/internal/{repair,remote,cache,segment,storeclient,config}/**", "**/store/**", "**/metadata/**", "!$test"]
          list-mode: lax
          allow: [github.com/tiercel/tiercel/internal/hosted/logstate]
          deny:
            - {pkg: github.com/tiercel/tiercel/internal/hosted, desc: nothing calls upward}
            - {pkg: github.com/tiercel/tiercel/internal/repair, desc: nothing calls upward}
        below-remote:
          files: ["**/internal/{cache,segment,storeclient,config}/**", "**/store/**", "**/metadata/**", "!$test"]
          deny:
            - {pkg: github.com/tiercel/tiercel/internal/remote, desc: nothing calls upward}
        below-cache:
          files: ["**/internal/{segment,storeclient,config}/**", "**/store/**", "**/metadata/**", "!$test"]
          deny:
            - {pkg: github.com/tiercel/tiercel/internal/cache, desc: nothing calls upward}
        below-segment:
          files: ["**/internal/{storeclient,config}/**", "**/store/**", "**/metadata/**", "!$test"]
          deny:
            - {pkg: github.com/tiercel/tiercel/internal/segment, desc: nothing calls upward}
        metadata:
          files: ["**/metadata/**", "!$test"]
          deny:
            - {pkg: github.com/tiercel/tiercel/store, desc: metadata knows nothing of the bucket}
  exclusions:
    presets: [std-error-handling]
formatters:
  enable: [gofmt, goimports]
