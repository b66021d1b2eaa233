# `make image` builds this with the version that `git describe` gives.
FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS
ARG TARGETARCH
# Without this argument, the version is the commit that is checked out.
ARG VERSION
# The context has git's references but not its objects, and git needs both directories to exist.
RUN mkdir -p .git/objects .git/refs out/empty \
 && version=${VERSION:-$(git --git-dir=.git rev-parse --verify --short=12 HEAD || echo devel)} \
 && CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -buildvcs=false -o out/tiercel \
    -ldflags "-X $(go list -m)/internal/version.release=$version" ./cmd/tiercel

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /src/out/tiercel /usr/local/bin/tiercel
COPY --from=build --chown=65532:65532 /src/out/empty /var/lib/tiercel
COPY --from=build --chown=65532:65532 /src/out/empty /tmp
USER 65532:65532
ENV TIERCEL_DATA_DIR=/var/lib/tiercel
VOLUME /var/lib/tiercel
EXPOSE 7405
ENTRYPOINT ["/usr/local/bin/tiercel"]
CMD ["serve"]
