package otellimit_test

import (
	"fmt"
	"slices"
	"strings"
	"testing"

	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/sdk/metric"
	"go.opentelemetry.io/otel/sdk/metric/metricdata"
	"go.opentelemetry.io/otel/sdk/trace"
	"go.opentelemetry.io/otel/sdk/trace/tracetest"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/limitertest"
	"github.com/tokenbucket/tokenbucket/otellimit"
	"github.com/tokenbucket/tokenbucket/rules"
)

func check(t *testing.T, err error) {
	t.Helper()
	if err != nil {
		t.Fatal(err)
	}
}

func TestMetrics(t *testing.T) {
	l, reader := limitertest.New(t).Limiter, metric.NewManualReader()
	_, err := otellimit.Register(l, metric.NewMeterProvider(metric.WithReader(reader)), attribute.String("limiter", "a"))
	check(t, err)
	set, err := rules.Parse([]byte("rules: [{name: api, limit: 2/h}, {name: trial, limit: 1/h, observe: true}]"))
	check(t, err)
	for range 3 {
		_, err := set.Decide(t.Context(), l, rules.Request{})
		check(t, err)
	}
	var collected metricdata.ResourceMetrics
	check(t, reader.Collect(t.Context(), &collected))
	var lines []string
	for _, m := range collected.ScopeMetrics[0].Metrics {
		sum, _ := m.Data.(metricdata.Sum[float64])
		gauge, _ := m.Data.(metricdata.Gauge[float64])
		for _, point := range append(sum.DataPoints, gauge.DataPoints...) {
			lines = append(lines, fmt.Sprint(m.Name, " ", point.Attributes.Encoded(attribute.DefaultEncoder()), " ", point.Value))
		}
	}
	for _, want := range []string{
		"decisions limiter=a,outcome=denied,source=redis 2", "rule_decisions limiter=a,outcome=allowed,rule=api 2", "rule_decisions limiter=a,outcome=denied,rule=api 1",
		"rule_decisions limiter=a,outcome=would_deny,rule=trial 1", "batch_size.bucket le=1,limiter=a 5", "batch_size.count limiter=a 5", "fleet_size limiter=a 1",
	} {
		if !slices.Contains(lines, "tokenbucket."+want) {
			t.Errorf("no %s in:\n%s", want, strings.Join(lines, "\n"))
		}
	}
}

func TestEvents(t *testing.T) {
	for withKey, observer := range map[bool]tokenbucket.Option{
		false: tokenbucket.WithObserver(otellimit.AddEvent), true: tokenbucket.WithObserver(otellimit.AddEventWithKey),
	} {
		l, spans := limitertest.New(t, observer).Limiter, tracetest.NewSpanRecorder()
		ctx, span := trace.NewTracerProvider(trace.WithSpanProcessor(spans)).Tracer("test").Start(t.Context(), "request")
		for range 2 {
			_, err := l.Allow(ctx, "secret", tokenbucket.PerMinute(1))
			check(t, err)
		}
		span.End()
		denial := attribute.NewSet(spans.Ended()[0].Events()[1].Attributes...)
		got := strings.ReplaceAll(denial.Encoded(attribute.DefaultEncoder()), "tokenbucket.", "")
		if strings.Replace(got, "key=secret,", "", 1) != "allowed=false,limit=1/min,remaining=0,retry_after=60,source=redis,taken=0" || strings.Contains(got, "secret") != withKey {
			t.Errorf("the denial is %s", got)
		}
	}
}
