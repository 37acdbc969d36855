// Package remote runs calls in Redis: it routes them to shards, batches them into script calls,
// and keeps each shard's clock.
package remote

import (
	"context"
	"sync"
	"sync/atomic"
	"time"

	"github.com/redis/go-redis/v9"

	"github.com/tokenbucket/tokenbucket/internal/clock"
)

// DefaultPrefix goes before every key, unless the user chooses another.
const DefaultPrefix = "tb:"

// Config is what a Store needs. The callbacks must not block.
type Config struct {
	Client   redis.UniversalClient
	Script   string
	Prefix   string
	HashTags int // how many to spread keys over, or 0
	Timeout  time.Duration
	Clock    clock.Clock

	// OnReports, unless it is nil, hears what each script call did to its buckets. It must not keep them.
	OnReports func([]*Report)
	// OnDown is called when a shard leaves the Up phase, with a key that is on it.
	OnDown func(s *Shard, key string)
}

// A Store is one limiter's use of a Redis client. It is safe for concurrent use.
type Store struct {
	Config
	Metrics Metrics
	welcome

	sha    string
	tagged []string // the prefix with each hash tag
	start  time.Time
	calls  sync.Pool // not global, since a channel may not cross a testing/synctest bubble

	home    *Shard                                  // takes the keys whose server is unknown: all of them, on a single server
	locate  func(key string) (*redis.Client, error) // nil unless the client is a Cluster or a Ring
	cluster cluster                                 // nil unless the client is one
	shards  sync.Map                                // *redis.Client to *Shard

	located atomic.Bool // locate has loaded the topology, so it no longer blocks
	closed  atomic.Bool
}

// The abilities of go-redis's clients, as interfaces so that types which embed a client have them too.
type (
	server interface {
		Options() *redis.Options
		PoolStats() *redis.PoolStats
		Pipeline() redis.Pipeliner
		AddHook(redis.Hook)
		Process(context.Context, redis.Cmder) error
	}
	cluster interface {
		MasterForKey(ctx context.Context, key string) (*redis.Client, error)
		ReloadState(ctx context.Context)
	}
	ring interface {
		GetShardClientForKey(key string) (*redis.Client, error)
	}
)

// New returns a Store. It does no I/O.
func New(c Config) *Store {
	c.Script = structForMiniredis + c.Script
	s := &Store{Config: c, sha: redis.NewScript(c.Script).Hash(), start: time.Now()}
	s.home = newShard(s, nil)
	s.tagged = taggedPrefixes(c.Prefix, c.HashTags)
	switch client := c.Client.(type) {
	case server:
		s.home.server = client
	case cluster:
		s.cluster = client
		s.locate = func(key string) (*redis.Client, error) { return client.MasterForKey(context.Background(), key) }
	case ring:
		s.locate = client.GetShardClientForKey
		s.located.Store(true)
	}
	return s
}

// Shard returns the shard that holds a key. It does no I/O.
func (s *Store) Shard(key string) *Shard {
	if !s.located.Load() {
		return s.home
	}
	node, err := s.locate(s.before(key) + key)
	if err != nil {
		return s.home
	}
	shard, ok := s.shards.Load(node)
	if !ok {
		shard, _ = s.shards.LoadOrStore(node, newShard(s, node))
	}
	return shard.(*Shard)
}

// Moved reports whether a key has left a shard for another server, as after a failover.
func (s *Store) Moved(key string, from *Shard) bool {
	now := s.Shard(key)
	return now != from && now != s.home
}

// loadTopology makes the one call to locate that can block.
func (s *Store) loadTopology() {
	if s.locate != nil && !s.located.Load() {
		if _, err := s.locate(s.Prefix); err == nil {
			s.located.Store(true)
		}
	}
}

// Close refuses new calls. Calls under way finish.
func (s *Store) Close() {
	s.closed.Store(true)
	s.home.dismiss()
	for _, shard := range s.shards.Range {
		shard.(*Shard).dismiss()
	}
}

// uptime is real time, which timeouts use even when Clock is fake.
func (s *Store) uptime() time.Duration { return time.Since(s.start) }
