package remote

// Which keys may share a script call. One address may be a proxy that sends a script to the shard of
// its first key and checks no other, which would put a bucket on every shard. So it is put to the test.

import (
	"context"
	"crypto/rand"
	"slices"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/bucket"
)

// A layout is which of a shard's keys are sure to be on one server.
type layout uint32

const (
	untested layout = iota
	together        // all of them
	byTag           // those with one hash tag
	apart           // none
)

const (
	witnesses  = 40          // two equal shards hold them all on one side once in 500 billion tests
	layoutLife = time.Minute // a proxy may be given more shards
)

var witnessRule = bucket.Compile(1, 1, time.Second, false)

// group returns a name that keys have in common if they are on one server.
func (l layout) group(s *Store, key string) string {
	if l == together {
		return ""
	}
	if tag := hashTag(s.before(key)); tag != "" && l == byTag {
		return tag
	}
	name := s.before(key) + key
	if tag := hashTag(name); tag != "" && l == byTag {
		return tag
	}
	return name
}

func (s *Shard) layout() layout { return layout(s.tested.Load()) }

// OneServer reports whether every key is on one server, as far as is known.
func (s *Store) OneServer() bool {
	l := s.home.layout()
	return s.home.server != nil && (l == together || l == untested)
}

// Group returns a name that keys have in common if a call on them all can be atomic. It hopes for
// the best of a server that has not been tested, so such a call may still get ErrSplit.
func (s *Store) Group(key string) string {
	switch {
	case s.OneServer():
		return ""
	case s.home.layout() == apart:
		return apart.group(s, key)
	}
	return byTag.group(s, key)
}

// scriptGroup returns a name that a shard's keys have in common if one script call can hold them all.
// A Ring sends a script to its first key's server, so a key that has moved since it was queued goes without the others.
func (s *Shard) scriptGroup(l layout, key string) string {
	if l == together && s.store.Shard(key) != s {
		l = byTag
	}
	return l.group(s.store, key)
}

// layoutFor returns the layout to send calls by. It tests the server if they are the first that need it.
func (s *Shard) layoutFor(calls []*call, pr *progress) (layout, error) {
	if s.store.cluster != nil {
		return byTag, nil
	}
	l, first := s.layout(), calls[0].asks[0].Key
	if !slices.ContainsFunc(calls, func(c *call) bool { return len(c.asks) > 1 || c.asks[0].Key != first }) {
		return l, nil
	}
	if l == untested {
		return s.test(context.Background(), pr)
	}
	if now, due := int64(s.store.uptime()), s.retestAt.Load(); now > due && s.retestAt.CompareAndSwap(due, now+int64(layoutLife)) {
		go s.retest()
	}
	return l, nil
}

func (s *Shard) retest() {
	ctx, cancel := context.WithTimeout(context.Background(), s.store.SetUpTime())
	defer cancel()
	_, _ = s.test(ctx, new(progress)) // if it fails the last result stands
}

// test finds the shard's layout, and keeps it. The error is the server's failure to take part.
func (s *Shard) test(ctx context.Context, pr *progress) (l layout, err error) {
	var ok bool
	if l = together; s.server != nil { // any other client may have shards that are down at present
		ok, err = s.holdsAll(ctx, pr, randomTag)
	}
	if !ok && err == nil {
		tag := s.keyOn(randomTag)
		l = byTag
		ok, err = s.holdsAll(ctx, pr, func() string { return tag + randomText() })
	}
	if err != nil {
		return untested, err
	}
	if !ok {
		l = apart
	}
	s.retestAt.Store(int64(s.store.uptime() + layoutLife))
	s.tested.Store(uint32(l))
	return l, nil
}

// keyOn returns a new key that belongs to the shard, unless the shard seems to have none.
func (s *Shard) keyOn(newKey func() string) (key string) {
	for range 1000 {
		if key = newKey(); s.store.Shard(key) == s {
			break
		}
	}
	return key
}

// holdsAll creates buckets in one script call, and reports whether each can then be deleted on its own.
func (s *Shard) holdsAll(ctx context.Context, pr *progress, newKey func() string) (bool, error) {
	create, remove := &plan{internal: true}, &plan{internal: true}
	var deletes []redis.Cmder
	for range witnesses {
		key := s.keyOn(newKey)
		ask := []bucket.Ask{{Target: bucket.Target{Key: key, Rule: &witnessRule}, N: 1}}
		create.add(&call{verb: take, asks: ask})
		deletes = append(deletes, redis.NewIntCmd(ctx, "hdel", s.store.before(key)+key, field(&witnessRule)))
		remove.add(&call{verb: reset, asks: ask})
	}
	s.exchange(ctx, pr, create)
	err := create.cmd.Err()
	if r := refusalOf(err); isReply(err) && (r == unknown || r == notTogether || r == forbiddenKey) {
		return false, nil // whatever its words, the server does not take these keys together
	} else if err != nil {
		return false, err
	}
	s.process(ctx, pr, deletes)
	all := true
	for _, del := range deletes {
		if err := del.Err(); err != nil && !isReply(err) {
			return false, err
		}
		all = all && del.(*redis.IntCmd).Val() == 1
	}
	if !all {
		s.exchange(ctx, pr, remove) // or else the strays expire in seconds
	}
	return all, nil
}

func randomText() string { return rand.Text()[:12] }

func randomTag() string { return "{" + randomText() + "}" }
