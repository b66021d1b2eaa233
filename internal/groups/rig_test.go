package groups

import (
	"log/slog"
	"strings"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/testenv/crashfs"
)

const (
	session          = 10 * time.Second
	rebalanceTimeout = time.Minute
	retention        = 24 * time.Hour
)

// rig is a coordinator whose helpers act on the group "g". Its members' metadata is a comma list of topics.
type rig struct {
	*Coordinator
	t    require.TestingT
	disk *crashfs.FS
}

const path = "/offsets"

func open(disk *crashfs.FS) (*Coordinator, error) {
	return openIn(disk, Options{
		Path: path, Retention: func() time.Duration { return retention }, Log: slog.New(slog.DiscardHandler),
		SubscribedTopics: func(metadata []byte) ([]string, bool) {
			return strings.Split(string(metadata), ","), len(metadata) > 0
		},
	})
}

func newRig(t *testing.T) *rig {
	r := &rig{t: t, disk: crashfs.New()}
	r.open()
	t.Cleanup(func() { require.NoError(t, r.Close()) })
	return r
}

func (r *rig) open() {
	c, err := open(r.disk)
	require.NoError(r.t, err)
	r.Coordinator = c
}

// restart loses whatever was not synced.
func (r *rig) restart() {
	r.disk = r.disk.PowerLoss(0, nil)
	require.NoError(r.t, r.Close())
	r.open()
}

// inFakeTime runs a test on synctest's clock.
func inFakeTime(t *testing.T, test func(*testing.T, *rig)) {
	synctest.Test(t, func(t *testing.T) { test(t, newRig(t)) })
}

// pass moves the fake clock on, and lets what was due happen.
func pass(d time.Duration) {
	time.Sleep(d)
	synctest.Wait()
}

func joinAs(who Identity, protocols ...string) JoinRequest {
	request := JoinRequest{
		Group: "g", Identity: who, ClientID: "client", ClientHost: "host", ProtocolType: "consumer",
		SessionTimeout: session, RebalanceTimeout: rebalanceTimeout,
	}
	if protocols == nil {
		protocols = []string{"range"}
	}
	for _, name := range protocols {
		request.Protocols = append(request.Protocols, Protocol{name, []byte("t")})
	}
	return request
}

func (r *rig) join(request JoinRequest) chan joinReply {
	replies := make(chan joinReply, 1)
	err := r.startJoin(request, replies)
	if err != nil {
		replies <- joinReply{err: err}
	}
	return replies
}

func (r *rig) sync(who Identity, generation int32, assignments map[string][]byte) chan syncReply {
	replies := make(chan syncReply, 1)
	err := r.startSync(SyncRequest{Group: "g", Identity: who, Generation: generation, Assignments: assignments}, replies)
	if err != nil {
		replies <- syncReply{err: err}
	}
	return replies
}

// answered returns a reply that must have come already.
func answered[R any](t require.TestingT, replies chan R) R {
	require.Len(t, replies, 1, "the request is still waiting")
	return <-replies
}

func (r *rig) joined(replies chan joinReply) JoinResult {
	reply := answered(r.t, replies)
	require.NoError(r.t, reply.err)
	return reply.JoinResult
}

// gather brings the group to CompletingRebalance with a member for each instance id; "" gives a dynamic one.
// The first member leads.
func (r *rig) gather(instances ...string) (members []Identity, generation int32) {
	for _, instance := range instances {
		newcomer := r.join(joinAs(Identity{InstanceID: instance}))
		for _, who := range members {
			r.join(joinAs(who))
		}
		result := r.joined(newcomer)
		members, generation = append(members, Identity{result.MemberID, instance}), result.Generation
	}
	return members, generation
}

// stabilize is gather, after which each member is assigned its own id.
func (r *rig) stabilize(instances ...string) (members []Identity, generation int32) {
	members, generation = r.gather(instances...)
	assignments := map[string][]byte{}
	for _, who := range members {
		assignments[who.MemberID] = []byte(who.MemberID)
	}
	for _, who := range members {
		reply := answered(r.t, r.sync(who, generation, assignments))
		require.NoError(r.t, reply.err)
		require.Equal(r.t, who.MemberID, string(reply.Assignment))
	}
	return members, generation
}

// beatFor passes time while the members send heartbeats.
func (r *rig) beatFor(d time.Duration, generation int32, members ...Identity) {
	for ; d > 0; d -= session / 2 {
		for _, who := range members {
			_ = r.Heartbeat("g", who, generation)
		}
		pass(min(d, session/2))
	}
}

func (r *rig) state() State { return r.Describe("g").State }

func partition(topic string, number int32) ids.Partition {
	return ids.Partition{Topic: topic, TopicID: ids.HashID([]byte(topic)), Number: number}
}

func at(offset int64, partitions ...ids.Partition) map[ids.Partition]Offset {
	offsets := map[ids.Partition]Offset{}
	for _, p := range partitions {
		offsets[p] = Offset{Offset: offset}
	}
	return offsets
}

func fromOutside(group string, offsets map[ids.Partition]Offset) CommitRequest {
	return CommitRequest{Group: group, Generation: -1, Offsets: offsets}
}

func (r *rig) commit(who Identity, generation int32, offsets map[ids.Partition]Offset) error {
	return r.Commit(CommitRequest{Group: "g", Identity: who, Generation: generation, Offsets: offsets})
}

func (r *rig) offsets(group string) map[ids.Partition]Offset {
	offsets, err := r.Offsets(group)
	require.NoError(r.t, err)
	return offsets
}
