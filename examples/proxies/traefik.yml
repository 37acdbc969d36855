# traefik --entrypoints.web.address=:8000 --providers.file.filename=traefik.yml
http:
  middlewares:
    limit:
      forwardAuth:
        address: http://127.0.0.1:8080/check
        trustForwardHeader: false # replace any X-Forwarded headers that the client has sent
  routers:
    app:
      entryPoints: [web]
      rule: PathPrefix(`/`)
      middlewares: [limit]
      service: app
  services:
    app:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
