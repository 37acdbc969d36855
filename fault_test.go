package tokenbucket_test

// Faults of real servers. These run in real time, so they wait for conditions and assert on counts.

import (
	"context"
	"fmt"
	"io"
	"slices"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/redis/go-redis/v9"

	tb "github.com/tokenbucket/tokenbucket"
	"github.com/tokenbucket/tokenbucket/internal/servers"
)

func started[S interface{ Close() }](t *testing.T, start func() (S, error)) S {
	t.Helper()
	servers.Require(t, servers.Binary())
	s, err := start()
	noError(t, err)
	t.Cleanup(s.Close)
	return s
}

func startRedis(t *testing.T, config ...string) *servers.Redis {
	t.Helper()
	return started(t, func() (*servers.Redis, error) { return servers.Start(config...) })
}

// A drill is three busy instances on one key.
type drill struct {
	*env
	instances []*tb.Limiter
	policy    tb.Fallback
	key       string
	stop      func() *history
}

// The capacity is large beside the rate, so that any extra burst shows, and scheduling delays do not.
var drillLimit = limit(60, 20, sec)

// startDrill uses the default options.
func startDrill(e *env, key string) *drill { return startDrillUnder(tb.FallbackAdaptive, e, key) }

func startDrillUnder(policy tb.Fallback, e *env, key string) *drill {
	d := &drill{env: e, policy: policy, key: key}
	for range 3 {
		d.instances = append(d.instances, e.plain(tb.WithTimeout(250*ms), tb.WithFallback(policy)))
	}
	d.await("the instances know of each other", func(s tb.Stats) bool { return s.FleetSize == 3 })
	d.stop = busy(key, drillLimit, 2*ms, d.instances...)
	e.Cleanup(func() { d.stop() })
	d.awaitAdmissions(tb.SourceRedis, 70)
	return d
}

func (d *drill) await(what string, done func(tb.Stats) bool) {
	d.Helper()
	for _, l := range d.instances {
		eventually(d, what, func() bool { return done(l.Stats()) })
	}
}

func (d *drill) awaitAdmissions(source tb.Source, n uint64) {
	d.Helper()
	total := func() (sum uint64) {
		for _, l := range d.instances {
			sum += l.Stats().Allowed[source]
		}
		return sum
	}
	goal := total() + n
	eventually(d, fmt.Sprintf("%v admits %d more", source, n), func() bool { return total() >= goal })
}

// outage waits until the fallback has admitted enough that forgetting it would show.
func (d *drill) outage() {
	d.Helper()
	d.await("fallback begins", func(s tb.Stats) bool { return s.InFallback })
	d.awaitAdmissions(tb.SourceFallback, 30)
}

// finish waits for recovery and checks the promise, with an allowance for what the fault may lose.
func (d *drill) finish(mayLose float64) {
	d.Helper()
	d.await("fallback ends", func(s tb.Stats) bool { return !s.InFallback })
	d.awaitAdmissions(tb.SourceRedis, 10)
	h := d.stop()
	allowed := 3 + 3 + mayLose // one request an instance, and one call in flight on each as the outage begins
	if d.policy == tb.FallbackAdaptive {
		for _, l := range d.instances { // learned shares may come to 1.15 times the limit
			allowed += float64(l.Stats().Allowed[tb.SourceFallback]) * 0.15 / 1.15
		}
	}
	between(d, "worst excess", excess(h.uses, drillLimit), -drillLimit.Capacity, allowed)
}

func TestFaultsOfOneServer(t *testing.T) {
	config := func(name, value string) func(*servers.Redis) error {
		return func(r *servers.Redis) error { return r.Admin.ConfigSet(ctx, name, value).Err() }
	}
	command := func(args ...any) func(*servers.Redis) error {
		return func(r *servers.Redis) error { return r.Admin.Do(ctx, args...).Err() }
	}
	signal := func(name string) func(*servers.Redis) error {
		return func(r *servers.Redis) error { return r.Signal(name) }
	}
	for name, fault := range map[string]struct{ begin, end func(*servers.Redis) error }{
		"killed, and restarted empty": {func(r *servers.Redis) error { r.Kill(); return nil }, (*servers.Redis).Restart},
		"stopped":                     {signal("STOP"), signal("CONT")},
		"memory full":                 {config("maxmemory", "1"), config("maxmemory", "0")},
		"no permission to write":      {command("acl", "setuser", "default", "-hset"), command("acl", "setuser", "default", "+hset")},
		"a read-only replica": {
			func(r *servers.Redis) error { return command("replicaof", "127.0.0.1", r.Port)(r) }, // of itself, so it never syncs
			command("replicaof", "no", "one"),
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			server := startRedis(t)
			d := startDrill(openOn(t, clientsOf(server.Addr)), "k")
			noError(t, fault.begin(server))
			d.outage()
			for _, l := range d.instances { // though PING works in some of these
				equal(t, "InFallback", l.Stats().InFallback, true)
			}
			noError(t, fault.end(server))
			d.finish(0)
		})
	}
}

func TestLostRepliesUnderLoad(t *testing.T) {
	t.Parallel()
	server, network := startRedis(t), overTCP()
	d := startDrill(openOn(t, func() redis.UniversalClient {
		return redis.NewClient(&redis.Options{Addr: server.Addr, Dialer: network.Dial})
	}), "k")
	for range 10 {
		network.loseReply.Store(true)
		d.awaitAdmissions(tb.SourceRedis, 2)
	}
	d.finish(10) // each lost reply is a call that was sent and never answered
}

func TestForbiddenFleetKeyChargesNothingTwice(t *testing.T) {
	server := startRedis(t, "user default on nopass ~* +@all -@sortedset")
	l, lim := openOn(t, clientsOf(server.Addr)).instance(), limit(10, 1, sec)
	equal(t, "result", must(l.AllowN(ctx, "k", lim, 3)), tb.Result{Allowed: true, Taken: 3, Remaining: 7, Tokens: 7, ResetAfter: 3 * sec, Source: tb.SourceRedis})
}

func TestSentinelFailover(t *testing.T) {
	t.Parallel()
	master := startRedis(t)
	started(t, master.StartReplica)
	sentinel := started(t, func() (*servers.Redis, error) { return master.StartSentinel("m") })
	noError(t, sentinel.AwaitInfo("slaves=1"))
	d := startDrill(openOn(t, func() redis.UniversalClient {
		return redis.NewFailoverClient(&redis.FailoverOptions{MasterName: "m", SentinelAddrs: []string{sentinel.Addr}})
	}), "k")
	master.Kill()
	d.await("fallback begins", func(s tb.Stats) bool { return s.InFallback })
	d.finish(0)
}

// keyAwayFrom returns a key on another master than the given keys.
func keyAwayFrom(e *env, c *servers.Cluster, others ...string) string {
	for i := 0; ; i++ {
		owner, _ := c.Owner(e.prefix + fmt.Sprint(i))
		if !slices.ContainsFunc(others, func(other string) bool { o, _ := c.Owner(e.prefix + other); return o == owner }) {
			return fmt.Sprint(i)
		}
	}
}

// unharmed checks that Redis goes on deciding for a key.
func (d *drill) unharmed(key string) {
	d.Helper()
	for range 50 {
		equal(d, "Source of a key on a healthy shard", must(d.instances[0].Allow(ctx, key, tb.PerSecond(1e6))).Source, tb.SourceRedis)
	}
}

func TestClusterShardHangs(t *testing.T) {
	t.Parallel()
	cluster := started(t, func() (*servers.Cluster, error) { return servers.StartCluster() })
	e := openOn(t, clientsOf(cluster.Addrs()...))
	healthy := keyAwayFrom(e, cluster, "k")
	owner, _ := cluster.Owner(e.prefix + "k")
	d := startDrill(e, "k")
	noError(t, owner.Signal("STOP"))
	d.unharmed(healthy)
	d.outage()
	d.unharmed(healthy)
	rs := must(d.instances[0].AllowAll(ctx, tb.Request{Key: "{}", Limit: drillLimit}, tb.Request{Key: "k", Limit: drillLimit}, tb.Request{Key: healthy, Limit: drillLimit}))
	equal(t, "sources of one call", [2]tb.Source{rs[1].Source, rs[2].Source}, [2]tb.Source{tb.SourceFallback, tb.SourceRedis})
	noError(t, owner.Signal("CONT"))
	d.finish(0)
}

// Two instances go on seeing the old topology for a while after the first has the new one.
func TestClusterFailover(t *testing.T) {
	for _, signal := range []string{"KILL", "STOP"} {
		t.Run(signal, func(t *testing.T) {
			t.Parallel()
			const timeout = "cluster-node-timeout 1500"
			cluster := started(t, func() (*servers.Cluster, error) { return servers.StartCluster(timeout) })
			var promoted atomic.Pointer[time.Time]
			var clients int
			e := openOn(t, func() redis.UniversalClient {
				client := redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs()})
				if clients++; clients > 2 { // after the env's own and the first instance's
					client.OnNewNode(func(node *redis.Client) { node.AddHook(&lateNews{promoted: &promoted}) })
				}
				return client
			})
			healthy := keyAwayFrom(e, cluster, "k")
			owner, _ := cluster.Owner(e.prefix + "k")
			replica := must(cluster.AddReplica(owner, timeout))
			d := startDrillUnder(tb.FallbackShare, e, "k") // whose ceiling does not widen in so long an outage
			noError(t, owner.Signal(signal))
			promoted.Store(new(time.Now().Add(time.Hour)))
			d.await("fallback begins", func(s tb.Stats) bool { return s.InFallback })
			d.unharmed(healthy)
			noError(t, replica.AwaitInfo("role:master"))
			promoted.Store(new(time.Now()))
			d.finish(0)
		})
	}
}

// lateNews fails a client's requests for the topology until 1.5 s after a promotion.
type lateNews struct {
	hook
	promoted *atomic.Pointer[time.Time]
}

func (h *lateNews) ProcessPipelineHook(next redis.ProcessPipelineHook) redis.ProcessPipelineHook {
	return next
}

func (h *lateNews) ProcessHook(next redis.ProcessHook) redis.ProcessHook {
	return func(ctx context.Context, cmd redis.Cmder) error {
		if at := h.promoted.Load(); cmd.Name() == "cluster" && at != nil && time.Since(*at) < 1500*ms {
			return io.ErrUnexpectedEOF
		}
		return next(ctx, cmd)
	}
}

func TestRingShardDies(t *testing.T) {
	t.Parallel()
	a, b := startRedis(t), startRedis(t)
	e := openOn(t, ringOf(a, b))
	on := func(server *servers.Redis) string {
		for i := 0; ; i++ {
			if must(e.admin.(*redis.Ring).GetShardClientForKey(e.prefix+fmt.Sprint(i))).Options().Addr == server.Addr {
				return fmt.Sprint(i)
			}
		}
	}
	healthy, d := on(b), startDrill(e, on(a))
	a.Kill()
	d.await("fallback begins", func(s tb.Stats) bool { return s.InFallback })
	d.unharmed(healthy)
	d.finish(0) // on the other shard, where go-redis moves the key
}

func TestReshardLosesAndDoublesNothing(t *testing.T) {
	t.Parallel()
	user := documentedUser() + " " + documented("On Cluster add `(.*?)`")
	cluster := started(t, func() (*servers.Cluster, error) { return servers.StartCluster(user) })
	e := openOn(t, func() redis.UniversalClient {
		return redis.NewClusterClient(&redis.ClusterOptions{Addrs: cluster.Addrs(), Username: "limiter", Password: "pw", ReadOnly: true})
	})
	e.prefix = "tb:"
	l, lim := e.instance(), limit(1e9, 1, sec)
	key := func(i int) string { return fmt.Sprint("{moving}", i%12) }

	var taken [12]atomic.Int64
	var calls atomic.Int64
	var done atomic.Bool
	var wg sync.WaitGroup
	for caller := range 16 {
		wg.Go(func() {
			for i := caller; !done.Load(); i++ {
				reqs := []tb.Request{{Key: key(i), Limit: lim, N: 1}, {Key: key(i + 5), Limit: lim, N: 1}}[:1+caller%2]
				rs, err := l.AllowAll(ctx, reqs...)
				calls.Add(1)
				for j, r := range rs {
					if taken[(i+5*j)%12].Add(r.Taken); r.Source != tb.SourceRedis {
						err = fmt.Errorf("decided by %v", r.Source)
					}
				}
				if err != nil || !rs.Allowed() {
					t.Errorf("%+v, %v", rs, err)
				}
			}
		})
	}
	e.instance()
	eventually(t, "heartbeats work under the ACL", func() bool { return l.Stats().FleetSize == 2 })
	from, slot := cluster.Owner("{moving}")
	to, _ := cluster.Owner(e.prefix + keyAwayFrom(e, cluster, "{moving}"))
	underLoad := func() {
		goal := calls.Load() + 200
		eventually(t, "more calls are made", func() bool { return calls.Load() >= goal })
	}
	underLoad()
	err := cluster.Migrate(slot, from, to, underLoad)
	underLoad()
	done.Store(true)
	wg.Wait()
	noError(t, err)
	for i := range taken {
		equal(t, "charged to "+key(i), 1e9-tokens(l, key(i), lim), float64(taken[i].Load()))
	}
}
