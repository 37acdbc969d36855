version: "2"

linters:
  default: standard
  enable: [bodyclose, errorlint, gocritic, gosec, misspell, nolintlint, revive, unconvert, unparam]
  settings:
    errcheck:
      exclude-functions: # these report nothing that their callers could act on
        - (*github.com/tokenbucket/tokenbucket.Limiter).Close
    gosec:
      excludes:
        - G115 # the conversions are of values that validation has bounded
        - G602 # it cannot tell that a decision has an outcome for each ask
  exclusions:
    rules:
      - path: _test\.go
        linters: [gosec]
      - path: example_test\.go # deferred calls read as users write them
        linters: [errcheck]
        source: '^\s*defer '

formatters:
  enable: [gofmt, goimports]
  settings:
    goimports:
      local-prefixes: [github.com/tokenbucket/tokenbucket]
