# docker compose up                    a Redis for development, on 127.0.0.1:6379
# docker compose --profile api up      also three replicas of examples/api, on ports 8081 to 8083
# docker compose --profile serve up    also two rate-limit servers behind nginx, on port 8000
services:
  redis:
    image: redis:8-alpine
    command: [redis-server, --save, ""]
    ports:
      - "127.0.0.1:6379:6379"
    healthcheck:
      test: [CMD, redis-cli, ping]
      interval: 2s
      timeout: 1s
      retries: 15

  api:
    profiles: [api]
    image: golang:1.26-alpine
    working_dir: /src
    command: [go, run, -buildvcs=false, ./examples/api, -listen, ":8080", -redis, "redis://redis:6379"]
    volumes:
      - .:/src:ro
      - go-modules:/go/pkg/mod
    ports:
      - "127.0.0.1:8081-8083:8080"
    deploy:
      replicas: 3
    depends_on:
      redis:
        condition: service_healthy

  limiter-a: &limiter
    profiles: [serve]
    build: .
    environment:
      REDIS_URL: redis://redis:6379
    volumes:
      - ./examples/proxies:/etc/tokenbucket:ro
    depends_on:
      redis:
        condition: service_healthy

  limiter-b: *limiter

  nginx:
    profiles: [serve]
    image: nginx:stable-alpine
    volumes:
      - ./examples/proxies/nginx-compose.conf:/etc/nginx/conf.d/default.conf:ro
      - ./examples/proxies/nginx-limit.conf:/etc/nginx/snippets/nginx-limit.conf:ro
    ports:
      - "127.0.0.1:8000:8000"
    depends_on: [limiter-a, limiter-b]

volumes:
  go-modules:
