// Package otellimit gives OpenTelemetry a limiter's metrics, and its decisions as events on spans.
package otellimit

import (
	"context"
	"strconv"
	"strings"

	"go.opentelemetry.io/otel"
	"go.opentelemetry.io/otel/attribute"
	"go.opentelemetry.io/otel/metric"
	"go.opentelemetry.io/otel/trace"

	"github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/metrics"
)

const scope = "github.com/tokenbucket/tokenbucket/otellimit"

// Register has a provider, or the global one if that is nil, read the metrics of promlimit when it
// collects. To tell several limiters apart, give each its own attributes.
//
// OpenTelemetry cannot collect a histogram that was counted elsewhere. So each is three counters,
// as in Prometheus: NAME.bucket with the attribute le, NAME.count and NAME.sum.
func Register(l *tokenbucket.Limiter, provider metric.MeterProvider, attrs ...attribute.KeyValue) (metric.Registration, error) {
	if provider == nil {
		provider = otel.GetMeterProvider()
	}
	meter := provider.Meter(scope)
	instruments := map[string]metric.Float64Observable{}
	var all []metric.Observable
	for _, m := range metrics.All {
		names := []string{m.Name}
		if m.Kind == metrics.Histogram {
			names = []string{m.Name + ".bucket", m.Name + ".count", m.Name + ".sum"}
		}
		for _, name := range names {
			var err error
			if m.Kind == metrics.Gauge {
				instruments[name], err = meter.Float64ObservableGauge("tokenbucket."+name, metric.WithDescription(m.Help))
			} else {
				instruments[name], err = meter.Float64ObservableCounter("tokenbucket."+name, metric.WithDescription(m.Help))
			}
			if err != nil {
				return nil, err
			}
			all = append(all, instruments[name])
		}
	}
	return meter.RegisterCallback(func(_ context.Context, o metric.Observer) error {
		observe := func(name string, value float64, own ...attribute.KeyValue) {
			o.ObserveFloat64(instruments[name], value, metric.WithAttributes(append(own, attrs...)...))
		}
		metrics.Read(l, func(m *metrics.Metric, n uint64, labels ...string) {
			var own []attribute.KeyValue
			for i, label := range labels {
				own = append(own, attribute.String(m.Labels[i], label))
			}
			observe(m.Name, float64(n), own...)
		}, func(m *metrics.Metric, h tokenbucket.Histogram) {
			for bound, n := range h.AtMost {
				observe(m.Name+".bucket", float64(n), attribute.String("le", strconv.FormatFloat(bound, 'f', -1, 64)))
			}
			observe(m.Name+".bucket", float64(h.Count), attribute.String("le", "+Inf"))
			observe(m.Name+".count", float64(h.Count))
			observe(m.Name+".sum", h.Sum)
		})
		return nil
	}, all...)
}

// AddEvent adds a decision to the caller's span, without its key. Pass it to [tokenbucket.WithObserver].
func AddEvent(ctx context.Context, e tokenbucket.Event) { addEvent(ctx, e, false) }

// AddEventWithKey is [AddEvent] with the key as well, which may say who the client is.
func AddEventWithKey(ctx context.Context, e tokenbucket.Event) { addEvent(ctx, e, true) }

func addEvent(ctx context.Context, e tokenbucket.Event, withKey bool) {
	span := trace.SpanFromContext(ctx)
	if !span.IsRecording() {
		return
	}
	attrs := []attribute.KeyValue{attribute.Stringer("tokenbucket.limit", e.Limit)}
	if withKey {
		attrs = append(attrs, attribute.String("tokenbucket.key", strings.ToValidUTF8(e.Key, "\uFFFD")))
	}
	if r := e.Result; e.Err != nil {
		attrs = append(attrs, attribute.String("tokenbucket.error", e.Err.Error()))
	} else {
		attrs = append(attrs, attribute.Bool("tokenbucket.allowed", r.Allowed), attribute.Int64("tokenbucket.taken", r.Taken),
			attribute.Int64("tokenbucket.remaining", r.Remaining), attribute.Stringer("tokenbucket.source", r.Source))
		if !r.Allowed && r.RetryAfter != tokenbucket.Never {
			attrs = append(attrs, attribute.Float64("tokenbucket.retry_after", r.RetryAfter.Seconds()))
		}
	}
	span.AddEvent("tokenbucket.decision", trace.WithAttributes(attrs...))
}
