package groups

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/ids"
)

// simulatedClient remembers what the coordinator told it, however stale.
type simulatedClient struct {
	Identity
	generation int32
	peers      []Member
	joining    chan joinReply
	syncing    chan syncReply
}

type simulation struct {
	*rig
	random  *rand.Rand
	clients []*simulatedClient
	// acknowledged holds the offsets that the group must have.
	acknowledged map[ids.Partition]Offset
}

func TestRandomClientsKeepTheRulesAndThenConverge(t *testing.T) {
	for seed := range uint64(40) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			inFakeTime(t, func(t *testing.T, r *rig) {
				s := &simulation{rig: r, random: rand.New(rand.NewPCG(seed, 0)), acknowledged: at(0)}
				for _, instance := range []string{"", "", "", "one", "two", "two"} {
					s.clients = append(s.clients, &simulatedClient{Identity: Identity{InstanceID: instance}})
				}
				for step := range int64(400) {
					s.act(s.clients[s.random.IntN(len(s.clients))], step)
					s.collectReplies()
					s.checkInvariants()
				}

				pass(newMemberTimeout + rebalanceTimeout)
				s.collectReplies()
				for _, c := range s.clients {
					require.True(t, c.joining == nil && c.syncing == nil, "a request was never answered")
				}
				require.Zero(t, r.members)
				require.Zero(t, r.memberBytes)
				r.stabilize("", "one", "")
			})
		})
	}
}

func (s *simulation) act(c *simulatedClient, step int64) {
	switch choice := s.random.IntN(100); {
	case choice < 30:
		offers := [][]string{{"a", "b"}, {"a", "b"}, {"b", "a"}, {"a"}, {"b"}}
		request := joinAs(c.Identity, offers[s.random.IntN(len(offers))]...)
		request.RequireMemberID, request.CanSkipAssignment = s.random.IntN(2) == 0, s.random.IntN(2) == 0
		c.joining = s.join(request)
	case choice < 55:
		assignments := map[string][]byte{}
		for _, peer := range c.peers {
			assignments[peer.MemberID] = fmt.Append(nil, c.generation)
		}
		c.syncing = s.sync(c.Identity, c.generation, assignments)
	case choice < 62:
		_ = s.Heartbeat("g", c.Identity, c.generation)
	case choice < 77:
		offsets := at(step, partition("t", s.random.Int32N(3)))
		if s.commit(c.Identity, c.generation, offsets) == nil {
			require.Equal(s.t, s.groups["g"].generation, c.generation, "a stale member committed")
			maps.Copy(s.acknowledged, offsets)
		}
	case choice < 84:
		_, err := s.Leave("g", []Identity{c.Identity})
		require.NoError(s.t, err)
	case choice < 87:
		c.MemberID = ""
	case choice < 96:
		pass(time.Duration(s.random.Int64N(int64(2 * session))))
	case choice < 99:
		if s.Delete([]string{"g"})[0] == nil {
			clear(s.acknowledged)
		}
	default:
		s.restart()
	}
	synctest.Wait()
}

func (s *simulation) collectReplies() {
	for _, c := range s.clients {
		if len(c.joining) > 0 {
			reply := <-c.joining
			c.joining, c.MemberID, c.generation, c.peers = nil, reply.MemberID, reply.Generation, reply.Members
		}
		if len(c.syncing) > 0 {
			reply := <-c.syncing
			c.syncing = nil
			if reply.err == nil {
				require.Equal(s.t, fmt.Sprint(c.generation), string(reply.Assignment))
			}
		}
	}
}

func (s *simulation) checkInvariants() {
	require.True(s.t, maps.Equal(s.acknowledged, s.offsets("g")), "offsets differ from those acknowledged")
	s.mu.Lock()
	defer s.mu.Unlock()
	var members int
	var memberBytes, storedBytes int64
	for _, g := range s.groups {
		require.True(s.t, g.state != Empty || len(g.members) == 0)
		require.True(s.t, g.state == Empty || len(g.members)+len(g.pending) > 0)
		members, memberBytes = len(g.members)+len(g.pending), int64(len(g.pending))*memberOverhead
		for _, m := range g.members {
			memberBytes += m.profileBytes + int64(len(m.assignment))
			require.True(s.t, slices.ContainsFunc(m.protocols, g.allSupport))
			require.True(s.t, m.joining == nil || g.state == PreparingRebalance)
			require.True(s.t, m.syncing == nil || g.state == CompletingRebalance)
			require.True(s.t, m.session.timer != nil || m.joining != nil || m.syncing != nil, "it can never expire")
		}
		require.True(s.t, g.deadline.timer != nil || g.state == Empty || g.state == Stable, "the wait can never end")
		for p, offset := range g.offsets {
			storedBytes += offsetBytes(p, offset.Offset)
		}
	}
	require.Equal(s.t, []int64{int64(members), memberBytes, storedBytes},
		[]int64{int64(s.members), s.memberBytes, s.offsetBytes})
}
