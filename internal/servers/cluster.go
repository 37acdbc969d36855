package servers

import (
	"context"
	"errors"
	"fmt"
	"strings"

	"github.com/redis/go-redis/v9"
)

// A Cluster is three masters that share the slots evenly, and any replicas.
type Cluster struct{ Nodes []*Redis }

const masters = 3

// StartCluster starts a Cluster that keeps serving the other slots while a master is down.
func StartCluster(config ...string) (*Cluster, error) {
	ctx, c := context.Background(), &Cluster{}
	for i := range masters {
		node, err := c.addNode(config)
		if err == nil {
			err = errors.Join(
				node.Admin.ClusterAddSlotsRange(ctx, 16384*i/masters, 16384*(i+1)/masters-1).Err(),
				node.Admin.Do(ctx, "cluster", "set-config-epoch", i+1).Err(),
				c.meet(node))
		}
		if err != nil {
			c.Close()
			return nil, err
		}
	}
	return c, errors.Join(c.awaitInfo("cluster_slots_assigned:16384"), c.awaitInfo("cluster_state:ok"))
}

func (c *Cluster) addNode(config []string) (*Redis, error) {
	node, err := Start(append([]string{"cluster-enabled yes", "cluster-require-full-coverage no"}, config...)...)
	if err == nil {
		c.Nodes = append(c.Nodes, node)
	}
	return node, err
}

// meet introduces a node to those before it.
func (c *Cluster) meet(node *Redis) error {
	ctx := context.Background()
	var err error
	for _, other := range c.Nodes[:len(c.Nodes)-1] {
		bus := other.Admin.ConfigGet(ctx, "cluster-port").Val()["cluster-port"]
		err = errors.Join(err, node.Admin.Do(ctx, "cluster", "meet", "127.0.0.1", other.Port, bus).Err())
	}
	return err
}

func (c *Cluster) awaitInfo(text string) error {
	var err error
	for _, node := range c.Nodes {
		err = errors.Join(err, awaitText(text, func() *redis.StringCmd { return node.Admin.ClusterInfo(context.Background()) }))
	}
	return err
}

// ID returns the node's name in its cluster.
func (r *Redis) ID() string { return r.Admin.ClusterMyID(context.Background()).Val() }

// AddReplica gives a master a replica, and waits until every node knows of it.
func (c *Cluster) AddReplica(master *Redis, config ...string) (*Redis, error) {
	ctx := context.Background()
	replica, err := c.addNode(config)
	if err != nil {
		return nil, err
	}
	err = errors.Join(
		c.meet(replica),
		Await(func() error { return replica.Admin.ClusterReplicate(ctx, master.ID()).Err() }),
		replica.AwaitInfo("master_link_status:up"))
	for _, node := range c.Nodes {
		err = errors.Join(err, awaitText("slave "+master.ID(), func() *redis.StringCmd { return node.Admin.ClusterNodes(ctx) }))
	}
	return replica, err
}

// Owner returns the master that was given a key's slot at the start, and the slot.
func (c *Cluster) Owner(key string) (*Redis, int) {
	slot := int(c.Nodes[0].Admin.ClusterKeySlot(context.Background(), key).Val())
	i := 0
	for slot >= 16384*(i+1)/masters {
		i++
	}
	return c.Nodes[i], slot
}

// Migrate moves a slot one key at a time, and calls between before and after each key.
func (c *Cluster) Migrate(slot int, from, to *Redis, between func()) error {
	ctx := context.Background()
	err := errors.Join(
		to.Admin.Do(ctx, "cluster", "setslot", slot, "importing", from.ID()).Err(),
		from.Admin.Do(ctx, "cluster", "setslot", slot, "migrating", to.ID()).Err())
	for err == nil {
		between()
		var keys []string
		if keys, err = from.Admin.ClusterGetKeysInSlot(ctx, slot, 1).Result(); len(keys) == 0 {
			break
		}
		err = from.Admin.Do(ctx, "migrate", "127.0.0.1", to.Port, keys[0], 0, 5000).Err()
	}
	for _, node := range append([]*Redis{to, from}, c.Nodes[:masters]...) {
		err = errors.Join(err, node.Admin.Do(ctx, "cluster", "setslot", slot, "node", to.ID()).Err())
	}
	if err != nil {
		return fmt.Errorf("migrating slot %d: %s", slot, strings.ReplaceAll(err.Error(), "\n", "; "))
	}
	return nil
}

// Addrs returns the nodes' addresses.
func (c *Cluster) Addrs() []string {
	var addrs []string
	for _, node := range c.Nodes {
		addrs = append(addrs, node.Addr)
	}
	return addrs
}

// Close ends every node.
func (c *Cluster) Close() {
	for _, node := range c.Nodes {
		node.Close()
	}
}
