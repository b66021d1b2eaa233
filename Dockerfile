FROM --platform=$BUILDPLATFORM golang:1.26 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS
ARG TARGETARCH
RUN CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH go build -trimpath -o /out/tiercel ./cmd/tiercel \
 && mkdir /out/empty

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /out/tiercel /usr/local/bin/tiercel
COPY --from=build --chown=65532:65532 /out/empty /var/lib/tiercel
COPY --from=build --chown=65532:65532 /out/empty /tmp
USER 65532:65532
ENV TIERCEL_DATA_DIR=/var/lib/tiercel
VOLUME /var/lib/tiercel
EXPOSE 7405
ENTRYPOINT ["/usr/local/bin/tiercel"]
CMD ["serve"]
