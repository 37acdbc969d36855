# docker build -t tokenbucket .
# docker run -p 127.0.0.1:8080:8080 -v "$PWD/examples/proxies:/etc/tokenbucket:ro" tokenbucket
FROM golang:1.26-alpine AS build
WORKDIR /src
COPY go.mod go.sum ./
RUN go mod download
COPY . .
RUN CGO_ENABLED=0 go build -trimpath -o /tokenbucket ./cmd/tokenbucket

FROM scratch
COPY --from=build /etc/ssl/certs/ca-certificates.crt /etc/ssl/certs/
COPY --from=build /tokenbucket /tokenbucket
USER 65534:65534
EXPOSE 8080 8081
ENTRYPOINT ["/tokenbucket"]
# Mount the directory, not the file, so that a file which is replaced is seen.
CMD ["serve", "--rules", "/etc/tokenbucket/limits.yaml", "--http", "0.0.0.0:8080", "--grpc", "0.0.0.0:8081", "--json"]
