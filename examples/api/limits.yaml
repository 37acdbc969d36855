rules:
  - name: metrics
    when: {path: /metrics}
    exempt: true
  - name: api
    by: [tenant]
    limit: 5/min
    overrides:
      - {when: {plan: free}, limit: [20/min, 1k/month]}
      - {when: {plan: pro}, limit: [50/s burst 100, 5M/month]}
