package groups

import (
	"cmp"
	"maps"
	"slices"
	"time"

	"github.com/tiercel/tiercel/internal/ids"
)

// State is a group's state, spelled as Kafka spells it.
type State string

// The states. Dead describes a group that does not exist.
const (
	Empty               State = "Empty"
	PreparingRebalance  State = "PreparingRebalance"
	CompletingRebalance State = "CompletingRebalance"
	Stable              State = "Stable"
	Dead                State = "Dead"
)

// group is guarded by its coordinator's lock, which the callers of its methods hold.
type group struct {
	coordinator *Coordinator
	id          string

	state                  State
	generation             int32
	protocolType, protocol string
	leader                 *member
	members                map[string]*member
	// instances holds the static members by instance id.
	instances map[string]*member
	// pending holds the expiry of each member id that was handed out and has not joined yet.
	pending map[string]*alarm
	// supporters counts the members that offer each protocol.
	supporters map[string]int
	// arrivals numbers the members in the order in which they came.
	arrivals int64
	// deadline ends the wait for joins, or for syncs.
	deadline alarm
	// emptySince is in Unix milliseconds, and 0 while the group has members.
	emptySince int64

	// offsets and saved mirror the file. saved is nil if the file does not hold the group.
	offsets map[ids.Partition]storedOffset
	saved   *groupRecord
	// writes counts the group's unfinished writes, and incoming the offsets that they may add.
	writes, incoming int
}

func (c *Coordinator) addGroup(id string) *group {
	g := &group{
		coordinator: c, id: id, state: Empty, emptySince: time.Now().UnixMilli(),
		members: map[string]*member{}, instances: map[string]*member{}, pending: map[string]*alarm{},
		supporters: map[string]int{}, offsets: map[ids.Partition]storedOffset{},
	}
	c.groups[id] = g
	return g
}

// forgetIfUnused removes a group that has nothing left in memory or in the file.
func (g *group) forgetIfUnused() {
	if g.state == Empty && len(g.pending) == 0 && g.saved == nil && g.writes == 0 {
		delete(g.coordinator.groups, g.id)
	}
}

// forgetIfNew keeps a request that was refused from leaving a group behind.
func (g *group) forgetIfNew() {
	if g.generation == 0 {
		g.forgetIfUnused()
	}
}

func (g *group) membersByArrival() []*member {
	return slices.SortedFunc(maps.Values(g.members), func(a, b *member) int { return cmp.Compare(a.arrival, b.arrival) })
}

// rebalance starts a rebalance unless one is being prepared, and ends the wait for joins if nobody is missing.
func (g *group) rebalance() {
	if g.state != PreparingRebalance {
		g.state, g.emptySince = PreparingRebalance, 0
		g.saveIfChanged()
		for _, m := range g.members {
			g.answerSync(m, syncReply{err: ErrRebalancing})
		}
		g.setDeadline(g.completeJoins)
	}
	g.completeJoinsIfAllCame()
}

func (g *group) setDeadline(work func()) {
	var timeout time.Duration
	for _, m := range g.members {
		timeout = max(timeout, m.rebalanceTimeout)
	}
	g.coordinator.setAlarm(&g.deadline, timeout, work)
}

func (g *group) completeJoinsIfAllCame() {
	if g.state != PreparingRebalance || len(g.pending) > 0 {
		return
	}
	for _, m := range g.members {
		if m.joining == nil {
			return
		}
	}
	g.completeJoins()
}

// completeJoins starts the next generation. Static members stay in it even if they have not joined again.
func (g *group) completeJoins() {
	g.deadline.stop()
	for _, m := range g.members {
		if m.joining == nil && m.instanceID == "" {
			g.remove(m, "it did not join within the rebalance timeout")
		}
	}
	members := g.membersByArrival()
	if len(members) == 0 {
		g.generation++
		g.state, g.protocol, g.emptySince = Empty, "", time.Now().UnixMilli()
		g.saveIfChanged()
		return
	}
	if g.leader == nil || g.leader.joining == nil {
		first := slices.IndexFunc(members, func(m *member) bool { return m.joining != nil })
		if first < 0 {
			// Only absent static members are left. They return, or their sessions expire.
			g.coordinator.setAlarm(&g.deadline, minSessionTimeout, g.completeJoins)
			return
		}
		g.leader = members[first]
	}
	g.generation++
	g.state, g.protocol = CompletingRebalance, g.selectProtocol()
	g.coordinator.rebalances++
	for _, m := range members {
		m.isNew, m.synced = false, false
		g.answerJoin(m, g.joinResult(m))
	}
	g.setDeadline(g.removeUnsynced)
	g.coordinator.log.Info("a consumer group rebalanced",
		"group", g.id, "generation", g.generation, "members", len(members), "protocol", g.protocol)
}

func (g *group) removeUnsynced() {
	before := len(g.members)
	for _, m := range g.members {
		if !m.synced {
			g.remove(m, "it did not ask for its assignment within the rebalance timeout")
		}
	}
	if len(g.members) < before {
		g.rebalance()
	}
}

func (g *group) allSupport(p Protocol) bool { return g.supporters[p.Name] == len(g.members) }

// selectProtocol lets each member vote for its favourite among the protocols that all support.
// The leader's preference breaks a tie.
func (g *group) selectProtocol() string {
	votes := map[string]int{}
	for _, m := range g.members {
		votes[m.protocols[slices.IndexFunc(m.protocols, g.allSupport)].Name]++
	}
	return slices.MaxFunc(g.leader.protocols, func(a, b Protocol) int { return votes[a.Name] - votes[b.Name] }).Name
}

// subscriptions returns a test of whether a member may be reading a topic. When in doubt, the test says yes.
func (g *group) subscriptions() func(topic string) bool {
	topics := map[string]bool{}
	for _, m := range g.members {
		subscribed, ok := g.coordinator.subscribedTopics(m.metadata(g.protocol))
		if !ok || g.protocolType != consumerProtocolType {
			return func(string) bool { return true }
		}
		for _, topic := range subscribed {
			topics[topic] = true
		}
	}
	return func(topic string) bool { return topics[topic] }
}

// consumerProtocolType marks a group of consumers, as opposed to one of Kafka Connect's workers, for example.
const consumerProtocolType = "consumer"
