package tier_test

import (
	"errors"
	"flag"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/tier"
)

var modelSeeds = flag.Int("model.seeds", 4, "how many schedules TestModel runs")

const modelSteps = 250

// node is a replica, with what the model expects of it.
type node struct {
	*replica
	// log has a record for every offset, deleted or not.
	log []record
	// knownEpoch is the last that it was told to lead or follow. A former leader goes on leading until it is told.
	knownEpoch int32
	leads      bool
}

// model is a broker's replication protocol over three replicas, each with a sidecar of its own.
type model struct {
	t      *testing.T
	random *rand.Rand
	// With unclean, a replica that lacks committed records may become the leader, and so lose them.
	unclean bool
	nodes   []*node
	leader  *node
	epoch   int32

	written   int
	committed int
	// Records may be gone if they are below deleted, or older than expiredMs.
	deleted, expiredMs int64
	seen               map[string]int
}

func common(a, b []record) (n int) {
	for n < min(len(a), len(b)) && a[n] == b[n] {
		n++
	}
	return n
}

func (m *model) anyNode() *node { return m.nodes[m.random.IntN(len(m.nodes))] }

func (m *model) note(event string, happened bool) {
	if happened {
		m.seen[event]++
	}
}

func (m *model) elect() {
	n := m.anyNode()
	for m.leader != nil && !m.unclean && common(n.log, m.leader.log) < m.committed {
		n = m.anyNode()
	}
	if m.leader != nil {
		kept := common(n.log, m.leader.log)
		m.note("a new leader", n != m.leader)
		m.note("committed records lost to an unclean election", kept < m.committed)
		m.committed = max(min(m.committed, kept), int(n.local.Offsets().HighWatermark))
	}
	m.epoch++
	m.leader, n.knownEpoch, n.leads = n, m.epoch, true
	n.lead(m.epoch)
}

func (m *model) produce(n *node) {
	records := make([]record, 1+m.random.IntN(3))
	for i := range records {
		m.written++
		records[i] = record{fmt.Sprintf("record %04d", m.written), hour(m.written + m.random.IntN(6))}
	}
	n.append(records...)
	n.log = append(slices.Clip(n.log), records...)
}

func (m *model) follow(n *node) {
	before, shared := n.local.Offsets(), common(n.log, m.leader.log)
	require.NoError(m.t, n.Follow(m.t.Context(), m.leader))
	after := n.local.Offsets()
	require.GreaterOrEqual(m.t, int(after.End), min(shared, m.committed), "it has dropped committed records")
	m.note("a truncation", after.End < before.End)
	m.note("a truncation below the local segments", after.End < before.LocalStart)
	m.note("a follower started from the bucket", after.End > before.End && after.Start < after.End)
	n.log, n.knownEpoch, n.leads = m.leader.log[:after.End], m.epoch, false
}

func (m *model) replicate(n *node) (more bool) {
	if n == m.leader {
		return false
	}
	if n.knownEpoch != m.epoch {
		m.follow(n)
	}
	// Often the leader's start offset is not passed on, so that the follower must learn it from the bucket.
	more, err := n.fetch(m.leader.replica, int64(m.random.IntN(600)), m.random.IntN(4) == 0)
	if errors.Is(err, localog.ErrOutOfRange) {
		m.follow(n)
		return true
	}
	require.NoError(m.t, err)
	n.log = m.leader.log[:n.local.Offsets().End]
	m.commit()
	return more
}

// commit moves the high watermark to what the leader and one follower have.
func (m *model) commit() {
	for _, n := range m.nodes {
		if n != m.leader && n.knownEpoch == m.epoch {
			m.committed = max(m.committed, len(n.log))
		}
	}
	m.leader.local.AdvanceHighWatermark(int64(m.committed))
}

// crash kills a replica, often in the middle of a pass.
func (m *model) crash(n *node) {
	n.sidecar.failAfter(int64(m.random.IntN(5)))
	err := n.Maintain(m.t.Context())
	if err != nil {
		require.ErrorIs(m.t, err, tier.ErrUnavailable)
	}
	m.note("a crash during a pass", err != nil)
	n.sidecar.before.Store(nil)
	n.kill()
	n.knownEpoch, n.leads = 0, false
	if n == m.leader {
		m.elect()
	}
}

func (m *model) restartSidecar(n *node) {
	n.sidecar.stop()
	if m.random.IntN(2) == 0 {
		require.NoError(m.t, os.RemoveAll(n.sidecar.dataDir))
	}
	n.sidecar.start()
}

// expire makes retention take some of the oldest records, on every replica.
func (m *model) expire() {
	m.expiredMs = max(m.expiredMs, hour(m.random.IntN(m.written/2+1)))
	for _, n := range m.nodes {
		// Timestamps are whole hours apart, so the test's own duration moves no record past the limit.
		n.options.Retention.Time = time.Since(time.UnixMilli(m.expiredMs)) + 59*time.Minute
		require.NoError(m.t, n.SetRetention(n.options.Retention))
	}
}

func (m *model) step() {
	switch n, choice := m.anyNode(), m.random.IntN(100); {
	case choice < 22:
		m.produce(m.leader)
	case choice < 26 && n.leads:
		m.produce(n)
	case choice < 52:
		for more := true; more; {
			more = m.replicate(n) && m.random.IntN(3) > 0
		}
	case choice < 64:
		n.roll()
	case choice < 80:
		n.maintain()
	case choice < 86:
		m.check(n)
	case choice < 92:
		m.elect()
	case choice < 95:
		m.crash(n)
	case choice < 97 && n != m.leader:
		n.wipe()
		n.log, n.knownEpoch, n.leads = nil, 0, false
	case choice == 97:
		m.restartSidecar(n)
	case choice == 98:
		m.expire()
	case choice == 99:
		offset := m.random.Int64N(m.leader.local.Offsets().HighWatermark*3/4 + 1)
		m.deleted = max(m.deleted, offset)
		require.NoError(m.t, m.leader.local.AdvanceStartOffset(offset))
	}
	for _, n := range m.nodes {
		m.checkOffsets(n)
	}
}

func (m *model) checkOffsets(n *node) {
	o := n.local.Offsets()
	require.Len(m.t, n.log, int(o.End))
	for ; m.deleted < o.Start; m.deleted++ {
		require.Less(m.t, n.log[m.deleted].timestampMs, m.expiredMs, "offset %d was deleted early", m.deleted)
	}
	if !m.unclean {
		require.LessOrEqual(m.t, int(o.HighWatermark), min(m.committed, common(n.log, m.leader.log)))
	}
}

// check reads a replica's whole log, and looks up a time.
func (m *model) check(n *node) {
	opts := localog.ReadOptions{MaxBytes: int64(m.random.IntN(2000)), AtLeastOne: true}
	o := n.local.Offsets()
	got, err := n.readFrom(o.Start, opts)
	for errors.Is(err, localog.ErrDeleted) {
		m.note("a start offset learned from the bucket", true)
		require.Greater(m.t, n.local.Offsets().Start, o.Start)
		o = n.local.Offsets()
		got, err = n.readFrom(o.Start, opts)
	}
	require.NoError(m.t, err)
	want := n.log[o.Start:o.HighWatermark]
	require.True(m.t, slices.Equal(want, got), "%+v:\nwant %v\n got %v", o, want, got)
	m.note("a read of both tiers", o.Start < o.LocalStart && o.LocalStart < o.HighWatermark)
	m.note("a read after a deletion", o.Start > 0)

	timestampMs := hour(m.random.IntN(m.written + 10))
	offset, foundMs, err := n.OffsetForTimestamp(m.t.Context(), timestampMs)
	require.NoError(m.t, err)
	wanted := [2]int64{-1, -1}
	if i := slices.IndexFunc(want, func(r record) bool { return r.timestampMs >= timestampMs }); i >= 0 {
		wanted = [2]int64{o.Start + int64(i), want[i].timestampMs}
	}
	require.Equal(m.t, wanted, [2]int64{offset, foundMs})

	for _, epoch := range m.leader.local.Epochs() {
		if n.knownEpoch == m.epoch && max(o.Start, m.leader.local.Offsets().Start) < epoch.Offset && epoch.Offset < o.End {
			require.Contains(m.t, n.local.Epochs(), epoch)
		}
	}
}

// settle lets every replica catch up and tier all that it can. Then each must serve the leader's log.
func (m *model) settle() {
	m.produce(m.leader)
	for range 2 {
		for _, n := range m.nodes {
			for more := true; more; {
				more = m.replicate(n)
			}
		}
	}
	for _, n := range append([]*node{m.leader}, m.nodes...) {
		n.roll()
		n.maintain()
		require.Equal(m.t, m.leader.log, n.log)
		require.Len(m.t, n.log, int(n.local.Offsets().HighWatermark))
		m.checkOffsets(n)
		m.check(n)
	}
	require.Equal(m.t, tier.Status{}, m.leader.Status())
}

func runModel(t *testing.T, seed int) (seen map[string]int) {
	m := &model{t: t, random: rand.New(rand.NewPCG(uint64(seed), 18)), unclean: seed%2 == 1, seen: map[string]int{}}
	// A short interval lets each sidecar see the others' copies soon.
	p := newPartition(t, "remote.log.manager.task.interval.ms=20", "remote.refresh.pages.per.pass=0", "fetch.max.bytes=1024")
	for i := range 3 {
		options := tier.Options{BrokerID: int32(i), SharedDisk: m.random.IntN(2) == 0}
		options.Retention.LocalBytes = []int64{0, 0, 500}[i]
		m.nodes = append(m.nodes, &node{replica: p.replica(options)})
	}
	m.elect()
	for range modelSteps {
		m.step()
	}
	m.settle()
	return m.seen
}

// Each schedule is named by its seed: -run TestModel/seeds/7$ with -model.seeds=8 repeats one.
func TestModel(t *testing.T) {
	var mu sync.Mutex
	seen, ran := map[string]int{}, 0
	t.Run("seeds", func(t *testing.T) {
		for seed := range *modelSeeds {
			t.Run(fmt.Sprint(seed), func(t *testing.T) {
				t.Parallel()
				events := runModel(t, seed)
				mu.Lock()
				defer mu.Unlock()
				ran++
				for event, n := range events {
					seen[event] += n
				}
			})
		}
	})
	for _, event := range slices.Sorted(maps.Keys(seen)) {
		t.Log(seen[event], event)
	}
	if ran == *modelSeeds {
		for _, event := range []string{
			"a new leader", "a truncation", "a follower started from the bucket", "a crash during a pass",
			"committed records lost to an unclean election", "a read of both tiers", "a read after a deletion",
		} {
			require.Positive(t, seen[event], "no schedule had %s", event)
		}
	}
}
