package tokenbucket

import (
	"context"
	"math"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// Unlimited admits every cost. It keeps no state and makes no round trip, so no pause applies to it.
// Its results have [math.MaxInt64] remaining, and come from [SourceLocal].
var Unlimited = Limit{Capacity: math.Inf(1), Rate: math.Inf(1), kind: new(kind)}

func unlimited(taken int64) bucket.Outcome {
	return bucket.Outcome{State: bucket.State{Rule: bucket.Unlimited}, Allowed: true, Taken: taken}
}

// takeSomeUnlimited is take for asks of which at least one is Unlimited.
func (l *Limiter) takeSomeUnlimited(ctx context.Context, asks []bucket.Ask, into bucket.Decision) (bucket.Decision, error) {
	var limited []bucket.Ask
	for i := range asks {
		if asks[i].Rule != bucket.Unlimited {
			limited = append(limited, asks[i])
		}
	}
	var d bucket.Decision
	if limited != nil {
		var err error
		if d, err = l.takeLimited(ctx, limited, nil); err != nil {
			return nil, err
		}
	}
	granted := d.Granted()
	for i := range asks {
		switch {
		case asks[i].Rule != bucket.Unlimited:
			into, d = append(into, d[0]), d[1:]
		case granted:
			into = append(into, unlimited(asks[i].N))
		default:
			into = append(into, unlimited(0))
		}
	}
	return into, nil
}
