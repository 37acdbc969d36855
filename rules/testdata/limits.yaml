rules:
  - name: health
    when: {path: [/healthz, /metrics]}
    exempt: true                  # no other rule applies
  - name: login
    when: {method: POST, path: /login}
    by: [ip]
    limit: 5/15m
  - name: api
    when: {path: /v1/*}
    by: [tenant]
    limit: [10/s, 100k/month]
    overrides:                    # the first that matches wins
      - {when: {tenant: acme}, limit: unlimited, until: 2027-03-01T00:00:00Z}
      - {when: {plan: pro}, limit: [100/s, 5M/month]}
  - name: search
    when: {path: /v1/search}
    by: [header.x-api-key]
    cost: 5
    limit: 60/min
    observe: true                 # counted, never enforced
