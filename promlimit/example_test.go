package promlimit_test

import (
	"github.com/prometheus/client_golang/prometheus"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/promlimit"
)

func ExampleNewCollector() {
	limiter, _ := tokenbucket.NewLocal()
	defer limiter.Close()

	prometheus.MustRegister(promlimit.NewCollector(limiter))
}
