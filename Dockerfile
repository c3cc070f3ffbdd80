# The build stage runs on the build host's architecture and cross-compiles.
FROM --platform=$BUILDPLATFORM golang:1.27 AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
ARG TARGETOS TARGETARCH
RUN --mount=type=cache,target=/root/.cache/go-build \
    export CGO_ENABLED=0 GOOS=$TARGETOS GOARCH=$TARGETARCH \
    && go build -trimpath -ldflags='-s -w' -o /out/kvrelay ./cmd/kvrelay \
    && bash .ci/licences >/out/THIRD-PARTY.txt \
    && mkdir /out/models

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /usr/share/doc/ca-certificates/copyright /usr/share/doc/ca-certificates/
COPY --from=build /out/kvrelay /usr/local/bin/kvrelay
# A new volume mounted at /models inherits this owner.
COPY --from=build --chown=65532:65532 /out/models /models
COPY --from=build /src/LICENSE /out/THIRD-PARTY.txt /usr/share/doc/kvrelay/
USER 65532:65532
# A published port cannot reach a container's loopback interface, so the API listens on 0.0.0.0.
# That requires KVRELAY_API_KEY, or KVRELAY_NO_AUTH=api if another layer controls access.
ENV HF_HOME=/models \
    KVRELAY_LISTEN=0.0.0.0:8000
EXPOSE 8000
# --start-period allows for the model download.
HEALTHCHECK --interval=5s --start-period=30m CMD ["kvrelay", "health"]
ENTRYPOINT ["kvrelay"]
CMD ["serve"]
