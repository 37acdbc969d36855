rules:
  - name: health
    when: {path: /healthz}
    exempt: true
  - name: login
    when: {method: POST, path: /login}
    by: [ip]
    limit: 5/15m
  - name: everything
    by: [ip]
    limit: 20/min
