package groups

import (
	"bytes"
	"cmp"
	"context"
	"fmt"
	"slices"
	"time"

	"github.com/google/uuid"
)

// JoinRequest asks to be in a group's next generation. A client that has no MemberID yet leaves it empty.
type JoinRequest struct {
	Group string
	Identity
	ClientID, ClientHost             string
	SessionTimeout, RebalanceTimeout time.Duration
	ProtocolType                     string
	// Protocols are in order of preference.
	Protocols []Protocol
	// RequireMemberID says that the client understands ErrMemberIDRequired.
	RequireMemberID bool
	// CanSkipAssignment says that the client understands JoinResult.SkipAssignment.
	CanSkipAssignment bool
}

// JoinResult describes a generation to one of its members.
type JoinResult struct {
	MemberID, LeaderID     string
	Generation             int32
	ProtocolType, Protocol string
	// Members is given to the leader only.
	Members []Member
	// SkipAssignment tells a leader that the present assignments stand.
	SkipAssignment bool
}

type joinReply struct {
	JoinResult
	err error
}

// Join waits until the group's next generation starts. With ErrMemberIDRequired, the result holds the id to use.
// If ctx ends first, the client stays a member until its session expires, as in Kafka.
func (c *Coordinator) Join(ctx context.Context, request JoinRequest) (JoinResult, error) {
	replies := make(chan joinReply, 1)
	err := c.startJoin(request, replies)
	if err != nil {
		return JoinResult{}, err
	}
	select {
	case reply := <-replies:
		return reply.JoinResult, reply.err
	case <-ctx.Done():
		return JoinResult{}, ctx.Err()
	}
}

// startJoin either returns an error, or sees to it that replies gets one reply.
func (c *Coordinator) startJoin(request JoinRequest, replies chan joinReply) error {
	err := c.checkJoin(request)
	if err != nil {
		return err
	}
	request.Protocols = copyDistinct(request.Protocols)
	c.mu.Lock()
	defer c.mu.Unlock()
	var g *group
	if request.MemberID == "" {
		g, err = c.findOrAdd(request.Group, ErrTooManyMembers)
	} else {
		g, err = c.findForMember(request.Group)
	}
	if err != nil {
		return err
	}
	defer g.forgetIfNew()
	switch {
	case !g.accepts(request):
		return ErrInconsistentProtocol
	case request.MemberID == "" && g.instances[request.InstanceID] != nil:
		return g.replaceStatic(g.instances[request.InstanceID], request, replies)
	case request.MemberID == "":
		return g.joinUnknown(request, replies)
	case g.pending[request.MemberID] != nil && request.InstanceID == "":
		return g.joinPending(request, replies)
	default:
		return g.rejoin(request, replies)
	}
}

func (c *Coordinator) checkJoin(r JoinRequest) error {
	longestName, metadataBytes := max(len(r.InstanceID), len(r.ProtocolType)), 0
	for _, p := range r.Protocols {
		longestName = max(longestName, len(p.Name))
		metadataBytes += len(p.Metadata)
	}
	switch {
	case r.Group == "" || len(r.Group) > maxNameBytes:
		return ErrInvalidGroupID
	case r.SessionTimeout < minSessionTimeout || r.SessionTimeout > maxSessionTimeout:
		return c.refuse(ErrInvalidSessionTimeout, r.Group,
			"%v is not between %v and %v", r.SessionTimeout, minSessionTimeout, maxSessionTimeout)
	case longestName > maxNameBytes:
		return c.refuse(ErrTooLarge, r.Group, "an instance id or a protocol's name may have %d bytes", maxNameBytes)
	case len(r.Protocols) > maxProtocols:
		return c.refuse(ErrTooLarge, r.Group, "a member may offer %d protocols", maxProtocols)
	case metadataBytes > maxMetadataBytes:
		return c.refuse(ErrTooLarge, r.Group, "a member's metadata may have %d bytes", maxMetadataBytes)
	}
	return nil
}

// copyDistinct keeps the first protocol of each name, so that a member who lists one twice has one vote for it.
func copyDistinct(protocols []Protocol) (distinct []Protocol) {
	for _, p := range protocols {
		if !slices.ContainsFunc(distinct, func(kept Protocol) bool { return kept.Name == p.Name }) {
			distinct = append(distinct, Protocol{p.Name, bytes.Clone(p.Metadata)})
		}
	}
	return distinct
}

// accepts keeps the promise that all members have a protocol in common.
func (g *group) accepts(r JoinRequest) bool {
	if len(g.members) == 0 {
		return r.ProtocolType != "" && len(r.Protocols) > 0
	}
	return r.ProtocolType == g.protocolType && slices.ContainsFunc(r.Protocols, g.allSupport)
}

func (r JoinRequest) newMemberID() string {
	return fmt.Sprintf("%.100s-%s", cmp.Or(r.InstanceID, r.ClientID), uuid.NewString())
}

func (r JoinRequest) profileBytes() int64 {
	size := memberOverhead + len(r.InstanceID) + len(r.ClientID) + len(r.ClientHost)
	for _, p := range r.Protocols {
		size += protocolOverhead + len(p.Name) + len(p.Metadata)
	}
	return int64(size)
}

func (g *group) joinUnknown(r JoinRequest, replies chan joinReply) error {
	err := g.checkRoomForMember()
	if err == nil {
		err = g.checkMemberBytes(ErrTooManyMembers, r.profileBytes())
	}
	if err != nil {
		return err
	}
	r.MemberID = r.newMemberID()
	if r.RequireMemberID && r.InstanceID == "" {
		g.addPending(r.MemberID, r.SessionTimeout)
		replies <- joinReply{JoinResult{MemberID: r.MemberID}, ErrMemberIDRequired}
		return nil
	}
	g.add(r, replies)
	return nil
}

func (g *group) joinPending(r JoinRequest, replies chan joinReply) error {
	g.removePending(r.MemberID)
	err := g.checkMemberBytes(ErrTooManyMembers, r.profileBytes())
	if err != nil {
		g.completeJoinsIfAllCame()
		return err
	}
	g.add(r, replies)
	return nil
}

func (g *group) add(r JoinRequest, replies chan joinReply) {
	g.arrivals++
	m := &member{id: r.MemberID, instanceID: r.InstanceID, arrival: g.arrivals, isNew: true, joining: replies}
	g.members[m.id] = m
	if m.instanceID != "" {
		g.instances[m.instanceID] = m
	}
	g.coordinator.members++
	g.protocolType = r.ProtocolType
	g.setProfile(m, r)
	g.renewSession(m)
	g.rebalance()
}

func (g *group) setProfile(m *member, r JoinRequest) {
	m.clientID, m.clientHost = r.ClientID, r.ClientHost
	m.sessionTimeout, m.rebalanceTimeout = r.SessionTimeout, r.RebalanceTimeout
	g.setProtocols(m, r.Protocols)
	g.coordinator.memberBytes += r.profileBytes() - m.profileBytes
	m.profileBytes = r.profileBytes()
}

func (g *group) rejoin(r JoinRequest, replies chan joinReply) error {
	m, err := g.member(r.Identity)
	if err != nil {
		return err
	}
	// A member that has nothing new to say has lost a reply. But a stable group's leader joins to ask for a
	// rebalance, for example when a topic has gained partitions.
	if m.offers(r.Protocols) && (g.state == CompletingRebalance || g.state == Stable && m != g.leader) {
		g.renewSession(m)
		replies <- joinReply{JoinResult: g.joinResult(m)}
		return nil
	}
	err = g.checkMemberBytes(ErrTooManyMembers, r.profileBytes()-m.profileBytes)
	if err != nil {
		return err
	}
	g.setProfile(m, r)
	m.failWaiting(ErrRebalancing)
	m.joining = replies
	g.rebalance()
	return nil
}

// replaceStatic gives a static member's place to the client that has just come with its instance id.
func (g *group) replaceStatic(m *member, r JoinRequest, replies chan joinReply) error {
	err := g.checkMemberBytes(ErrTooManyMembers, r.profileBytes()-m.profileBytes)
	if err != nil {
		return err
	}
	m.failWaiting(ErrFencedInstance)
	formerID := m.id
	delete(g.members, formerID)
	m.id, m.joining = r.newMemberID(), replies
	g.members[m.id] = m
	g.setProfile(m, r)
	g.renewSession(m)
	// In CompletingRebalance the leader is assigning to the former id, so the rebalance must start again.
	if g.state != Stable || g.selectProtocol() != g.protocol {
		g.rebalance()
		return nil
	}
	result := g.joinResult(m)
	if m == g.leader && r.CanSkipAssignment {
		result.SkipAssignment = true
	} else if m == g.leader {
		// A client that thought itself the leader would compute assignments that nobody receives.
		result.LeaderID, result.Members = formerID, nil
	}
	g.answerJoin(m, result)
	return nil
}

func (g *group) joinResult(m *member) JoinResult {
	result := JoinResult{
		MemberID: m.id, LeaderID: g.leader.id, Generation: g.generation,
		ProtocolType: g.protocolType, Protocol: g.protocol,
	}
	if m == g.leader {
		result.Members = g.describeMembers(true)
	}
	return result
}

func (g *group) answerJoin(m *member, result JoinResult) {
	if m.joining != nil {
		m.joining <- joinReply{JoinResult: result}
		m.joining = nil
		g.renewSession(m)
	}
}
