package groups

import (
	"bytes"
	"slices"
	"time"
)

// Identity is how a client names itself in a group. Only a static member has an InstanceID.
type Identity struct {
	MemberID, InstanceID string
}

// Protocol is a way to assign work that a member offers, with what the leader needs to know for it.
type Protocol struct {
	Name     string
	Metadata []byte
}

type member struct {
	id, instanceID                   string
	clientID, clientHost             string
	arrival                          int64
	sessionTimeout, rebalanceTimeout time.Duration
	protocols                        []Protocol
	assignment                       []byte
	// profileBytes is the memory counted for all but the assignment.
	profileBytes int64
	session      alarm
	// isNew holds until the member's first join is answered.
	isNew bool
	// synced says that the member has asked for its assignment in this generation.
	synced bool
	// joining and syncing are set while a request waits. Each has room for its one reply.
	joining chan joinReply
	syncing chan syncReply
}

func (m *member) metadata(protocol string) []byte {
	for _, p := range m.protocols {
		if p.Name == protocol {
			return p.Metadata
		}
	}
	return nil
}

func (m *member) offers(protocols []Protocol) bool {
	return slices.EqualFunc(m.protocols, protocols, func(a, b Protocol) bool {
		return a.Name == b.Name && bytes.Equal(a.Metadata, b.Metadata)
	})
}

func (m *member) failWaiting(err error) {
	if m.joining != nil {
		m.joining <- joinReply{err: err}
	}
	if m.syncing != nil {
		m.syncing <- syncReply{err: err}
	}
	m.joining, m.syncing = nil, nil
}

// member returns the member that a request comes from.
func (g *group) member(who Identity) (*member, error) {
	m := g.members[who.MemberID]
	if who.InstanceID != "" {
		m = g.instances[who.InstanceID]
	}
	if m == nil {
		return nil, ErrUnknownMember
	}
	if m.id != who.MemberID {
		return nil, ErrFencedInstance
	}
	return m, nil
}

func (g *group) currentMember(who Identity, generation int32) (*member, error) {
	m, err := g.member(who)
	if err == nil && generation != g.generation {
		return nil, ErrIllegalGeneration
	}
	return m, err
}

// renewSession restarts the member's session timeout. A member cannot send heartbeats while its request waits,
// so it does not expire then, and the reply renews its session.
func (g *group) renewSession(m *member) {
	timeout := m.sessionTimeout
	if m.isNew {
		timeout = newMemberTimeout
	}
	g.coordinator.setAlarm(&m.session, timeout, func() {
		if m.isNew || m.joining == nil && m.syncing == nil {
			g.remove(m, "its session timed out")
			g.rebalance()
		}
	})
}

func (g *group) setProtocols(m *member, protocols []Protocol) {
	for _, p := range m.protocols {
		g.supporters[p.Name]--
		if g.supporters[p.Name] == 0 {
			delete(g.supporters, p.Name)
		}
	}
	m.protocols = protocols
	for _, p := range protocols {
		g.supporters[p.Name]++
	}
}

func (g *group) setAssignment(m *member, assignment []byte) {
	g.coordinator.memberBytes += int64(len(assignment) - len(m.assignment))
	m.assignment = bytes.Clone(assignment)
}

// remove takes a member out of the group. The caller sees to the rebalance.
func (g *group) remove(m *member, reason string) {
	c := g.coordinator
	m.session.stop()
	m.failWaiting(ErrUnknownMember)
	g.setProtocols(m, nil)
	g.setAssignment(m, nil)
	delete(g.members, m.id)
	delete(g.instances, m.instanceID)
	if g.leader == m {
		g.leader = nil
	}
	c.members--
	c.memberBytes -= m.profileBytes
	c.log.Info("removed a member from its consumer group", "group", g.id, "member", m.id, "reason", reason)
}

func (g *group) addPending(id string, timeout time.Duration) {
	c := g.coordinator
	g.pending[id] = &alarm{}
	c.members++
	c.memberBytes += memberOverhead
	c.setAlarm(g.pending[id], timeout, func() {
		g.removePending(id)
		g.completeJoinsIfAllCame()
	})
}

func (g *group) removePending(id string) {
	g.pending[id].stop()
	delete(g.pending, id)
	g.coordinator.members--
	g.coordinator.memberBytes -= memberOverhead
}

// findForMember returns the group that a member's request names. The caller holds mu.
func (c *Coordinator) findForMember(id string) (*group, error) {
	if id == "" {
		return nil, ErrInvalidGroupID
	}
	return c.find(id, ErrUnknownMember)
}

// Heartbeat keeps a member's session alive. It returns ErrRebalancing when the member must join again.
func (c *Coordinator) Heartbeat(group string, who Identity, generation int32) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	g, err := c.findForMember(group)
	if err != nil {
		return err
	}
	m, err := g.currentMember(who, generation)
	if err != nil {
		return err
	}
	g.renewSession(m)
	if g.state == PreparingRebalance {
		return ErrRebalancing
	}
	return nil
}

// Leave removes members, and returns the outcome for each. An instance id alone is enough to name a static member.
func (c *Coordinator) Leave(group string, leaving []Identity) ([]error, error) {
	if group == "" {
		return nil, ErrInvalidGroupID
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	g, err := c.find(group, nil)
	if err != nil {
		return nil, err
	}
	if g == nil {
		return slices.Repeat([]error{ErrUnknownMember}, len(leaving)), nil
	}
	outcomes := make([]error, len(leaving))
	before := len(g.members)
	for i, who := range leaving {
		outcomes[i] = g.leave(who)
	}
	if len(g.members) < before {
		g.rebalance()
	} else {
		g.completeJoinsIfAllCame()
	}
	return outcomes, nil
}

func (g *group) leave(who Identity) error {
	if g.pending[who.MemberID] != nil {
		g.removePending(who.MemberID)
		return nil
	}
	if static := g.instances[who.InstanceID]; static != nil && who.MemberID == "" {
		who.MemberID = static.id
	}
	m, err := g.member(who)
	if err == nil {
		g.remove(m, "it left")
	}
	return err
}
