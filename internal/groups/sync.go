package groups

import "context"

// SyncRequest asks for a member's assignment in the generation that it has joined.
type SyncRequest struct {
	Group string
	Identity
	Generation int32
	// ProtocolType and Protocol must be the group's, unless they are nil.
	ProtocolType, Protocol *string
	// Assignments, by member id, are sent by the leader.
	Assignments map[string][]byte
}

// SyncResult holds a member's assignment.
type SyncResult struct {
	ProtocolType, Protocol string
	Assignment             []byte
}

type syncReply struct {
	SyncResult
	err error
}

// Sync waits until the leader has sent the generation's assignments.
func (c *Coordinator) Sync(ctx context.Context, request SyncRequest) (SyncResult, error) {
	replies := make(chan syncReply, 1)
	err := c.startSync(request, replies)
	if err != nil {
		return SyncResult{}, err
	}
	select {
	case reply := <-replies:
		return reply.SyncResult, reply.err
	case <-ctx.Done():
		return SyncResult{}, ctx.Err()
	}
}

// startSync either returns an error, or sees to it that replies gets one reply.
func (c *Coordinator) startSync(r SyncRequest, replies chan syncReply) error {
	c.mu.Lock()
	defer c.mu.Unlock()
	g, err := c.findForMember(r.Group)
	if err != nil {
		return err
	}
	m, err := g.currentMember(r.Identity, r.Generation)
	switch {
	case err != nil:
		return err
	case r.ProtocolType != nil && *r.ProtocolType != g.protocolType, r.Protocol != nil && *r.Protocol != g.protocol:
		return ErrInconsistentProtocol
	case g.state == PreparingRebalance:
		return ErrRebalancing
	}
	m.failWaiting(ErrRebalancing)
	m.syncing, m.synced = replies, true
	if g.state == Stable {
		g.answerSync(m, g.assignmentOf(m))
	} else if m == g.leader {
		g.assign(r.Assignments)
	}
	return nil
}

// assign ends a rebalance. A member that the leader left out gets an empty assignment.
func (g *group) assign(assignments map[string][]byte) {
	err := g.checkAssignments(assignments)
	if err != nil {
		g.answerSync(g.leader, syncReply{err: err})
		g.rebalance()
		return
	}
	g.state = Stable
	for id, m := range g.members {
		g.setAssignment(m, assignments[id])
		g.answerSync(m, g.assignmentOf(m))
	}
}

func (g *group) checkAssignments(assignments map[string][]byte) error {
	var growth int64
	for id, m := range g.members {
		if len(assignments[id]) > maxAssignmentBytes {
			return g.coordinator.refuse(ErrTooLarge, g.id, "a member's assignment may have %d bytes", maxAssignmentBytes)
		}
		growth += int64(len(assignments[id]) - len(m.assignment))
	}
	return g.checkMemberBytes(ErrTooLarge, growth)
}

func (g *group) assignmentOf(m *member) syncReply {
	return syncReply{SyncResult: SyncResult{ProtocolType: g.protocolType, Protocol: g.protocol, Assignment: m.assignment}}
}

func (g *group) answerSync(m *member, reply syncReply) {
	if m.syncing != nil {
		m.syncing <- reply
		m.syncing = nil
		g.renewSession(m)
	}
}
