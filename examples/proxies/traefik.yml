# traefik --entrypoints.web.address=:8000 --providers.file.filename=traefik.yml
http:
  middlewares:
    scrub: # of what a client could send through a trusted load balancer
      headers:
        customRequestHeaders: {X-Forwarded-Method: "", X-Forwarded-Uri: ""}
    limit:
      forwardAuth:
        address: http://127.0.0.1:8080/check
        trustForwardHeader: false # true behind a load balancer
  routers:
    app:
      entryPoints: [web]
      rule: PathPrefix(`/`)
      middlewares: [scrub, limit]
      service: app
  services:
    app:
      loadBalancer:
        servers:
          - url: http://127.0.0.1:3000
