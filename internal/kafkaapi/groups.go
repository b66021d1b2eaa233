package kafkaapi

import (
	"errors"
	"fmt"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/groups"
)

func init() {
	offer(api{key: kmsg.FindCoordinator, newest: 4}, (*Server).findCoordinator)
	offer(api{key: kmsg.JoinGroup, newest: 9, parks: true}, (*Server).joinGroup)
	offer(api{key: kmsg.SyncGroup, newest: 5, parks: true}, (*Server).syncGroup)
	offer(api{key: kmsg.Heartbeat, newest: 4}, (*Server).heartbeat)
	offer(api{key: kmsg.LeaveGroup, newest: 5}, (*Server).leaveGroup)
}

var groupRefusals = []struct {
	cause error
	code  *kerr.Error
}{
	{groups.ErrInvalidGroupID, kerr.InvalidGroupID},
	{groups.ErrInvalidSessionTimeout, kerr.InvalidSessionTimeout},
	{groups.ErrInconsistentProtocol, kerr.InconsistentGroupProtocol},
	{groups.ErrMemberIDRequired, kerr.MemberIDRequired},
	{groups.ErrUnknownMember, kerr.UnknownMemberID},
	{groups.ErrFencedInstance, kerr.FencedInstanceID},
	{groups.ErrIllegalGeneration, kerr.IllegalGeneration},
	{groups.ErrRebalancing, kerr.RebalanceInProgress},
	{groups.ErrGroupNotFound, kerr.GroupIDNotFound},
	{groups.ErrNotEmpty, kerr.NonEmptyGroup},
	{groups.ErrSubscribed, kerr.GroupSubscribedToTopic},
	{groups.ErrTooManyMembers, kerr.GroupMaxSizeReached},
	{groups.ErrTooLarge, kerr.MessageTooLarge},
	{groups.ErrTooManyOffsets, kerr.InvalidCommitOffsetSize},
	{groups.ErrMetadataTooLarge, kerr.OffsetMetadataTooLarge},
}

// groupCode translates an outcome. What is not a refusal, such as a full disk or a shutdown, is worth retrying.
func groupCode(err error) int16 {
	if err == nil {
		return 0
	}
	for _, refusal := range groupRefusals {
		if errors.Is(err, refusal.cause) {
			return refusal.code.Code
		}
	}
	return kerr.CoordinatorNotAvailable.Code
}

// mayUseGroup reports whether the client has the right to a group, and logs a denial.
func (s *Server) mayUseGroup(c *call, id string) bool {
	allowed := c.rights.Group(auth.Read, id)
	if !allowed {
		reason := fmt.Sprintf("%s needs the read right to the group %.260q", c.request, id)
		s.Guard.LogDenial(c.connection.socket.RemoteAddr(), reason)
	}
	return allowed
}

// SubscribedTopics reads the topics from a consumer's protocol metadata, with which every version of it starts.
func SubscribedTopics(metadata []byte) (topics []string, ok bool) {
	fields := kbin.Reader{Src: metadata}
	version := fields.Int16()
	for range fields.ArrayLen() {
		topics = append(topics, fields.String())
	}
	return topics, version >= 0 && fields.Ok()
}

func memberIdentity(memberID string, instanceID *string) groups.Identity {
	return groups.Identity{MemberID: memberID, InstanceID: emptyIfNull(instanceID)}
}

func emptyIfNull(text *string) string {
	if text == nil {
		return ""
	}
	return *text
}

func nullIfEmpty(text string) *string {
	if text == "" {
		return nil
	}
	return &text
}

func (s *Server) findCoordinator(c *call, r *kmsg.FindCoordinatorRequest) (kmsg.Response, error) {
	reply := kmsg.NewPtrFindCoordinatorResponse()
	if r.Version < 4 {
		found := s.coordinatorOf(c, r.CoordinatorType, r.CoordinatorKey)
		reply.ErrorCode, reply.ErrorMessage = found.ErrorCode, found.ErrorMessage
		reply.NodeID, reply.Host, reply.Port = found.NodeID, found.Host, found.Port
	}
	for _, key := range r.CoordinatorKeys {
		reply.Coordinators = append(reply.Coordinators, s.coordinatorOf(c, r.CoordinatorType, key))
	}
	return reply, nil
}

func (s *Server) coordinatorOf(c *call, keyType int8, key string) kmsg.FindCoordinatorResponseCoordinator {
	const groupKey, transactionKey = 0, 1
	found := kmsg.FindCoordinatorResponseCoordinator{Key: key, NodeID: -1, Port: -1}
	switch {
	case keyType == transactionKey:
		found.ErrorCode, found.ErrorMessage = s.outcome(c, "a transaction", errTransactional, nil)
	case keyType != groupKey:
		found.ErrorCode, found.ErrorMessage = kerr.InvalidRequest.Code, new("Tiercel coordinates only consumer groups")
	case !s.mayUseGroup(c, key):
		found.ErrorCode = kerr.GroupAuthorizationFailed.Code
	default:
		found.NodeID, found.Host, found.Port = nodeID, s.Host, s.Port
	}
	return found
}

func (s *Server) joinGroup(c *call, r *kmsg.JoinGroupRequest) (kmsg.Response, error) {
	reply := &kmsg.JoinGroupResponse{Generation: -1, MemberID: r.MemberID}
	if r.Version < 7 {
		reply.Protocol = new("")
	}
	if !s.mayUseGroup(c, r.Group) {
		reply.ErrorCode = kerr.GroupAuthorizationFailed.Code
		return reply, nil
	}
	request := joinRequest(c, r)
	// The frame is not charged to any budget, so it must not stay in memory during the wait.
	*r = kmsg.JoinGroupRequest{Version: r.Version}
	result, err := s.Groups.Join(c.ctx, request)
	if result.MemberID != "" {
		reply.MemberID = result.MemberID
	}
	if err != nil {
		reply.ErrorCode = groupCode(err)
		return reply, nil
	}
	reply.Generation, reply.LeaderID, reply.SkipAssignment = result.Generation, result.LeaderID, result.SkipAssignment
	reply.ProtocolType, reply.Protocol = &result.ProtocolType, &result.Protocol
	for _, m := range result.Members {
		reply.Members = append(reply.Members, kmsg.JoinGroupResponseMember{
			MemberID: m.MemberID, InstanceID: nullIfEmpty(m.InstanceID), ProtocolMetadata: m.Metadata,
		})
	}
	return reply, nil
}

func joinRequest(c *call, r *kmsg.JoinGroupRequest) groups.JoinRequest {
	request := groups.JoinRequest{
		Group: r.Group, Identity: memberIdentity(r.MemberID, r.InstanceID), ProtocolType: r.ProtocolType,
		// Kafka shows a host as Java prints an address.
		ClientID: c.clientID, ClientHost: "/" + c.clientHost,
		SessionTimeout:   time.Duration(r.SessionTimeoutMillis) * time.Millisecond,
		RebalanceTimeout: time.Duration(r.RebalanceTimeoutMillis) * time.Millisecond,
		RequireMemberID:  r.Version >= 4, CanSkipAssignment: r.Version >= 9,
	}
	if r.Version == 0 {
		request.RebalanceTimeout = request.SessionTimeout
	}
	for _, p := range r.Protocols {
		request.Protocols = append(request.Protocols, groups.Protocol{Name: p.Name, Metadata: p.Metadata})
	}
	return request
}

func (s *Server) syncGroup(c *call, r *kmsg.SyncGroupRequest) (kmsg.Response, error) {
	if !s.mayUseGroup(c, r.Group) {
		return &kmsg.SyncGroupResponse{ErrorCode: kerr.GroupAuthorizationFailed.Code}, nil
	}
	assignments := map[string][]byte{}
	for _, a := range r.GroupAssignment {
		assignments[a.MemberID] = a.MemberAssignment
	}
	request := groups.SyncRequest{
		Group: r.Group, Identity: memberIdentity(r.MemberID, r.InstanceID), Generation: r.Generation,
		ProtocolType: r.ProtocolType, Protocol: r.Protocol, Assignments: assignments,
	}
	// As in joinGroup, this lets go of the frame.
	*r = kmsg.SyncGroupRequest{Version: r.Version}
	result, err := s.Groups.Sync(c.ctx, request)
	if err != nil {
		return &kmsg.SyncGroupResponse{ErrorCode: groupCode(err)}, nil
	}
	return &kmsg.SyncGroupResponse{
		ProtocolType: &result.ProtocolType, Protocol: &result.Protocol, MemberAssignment: result.Assignment,
	}, nil
}

func (s *Server) heartbeat(c *call, r *kmsg.HeartbeatRequest) (kmsg.Response, error) {
	if !s.mayUseGroup(c, r.Group) {
		return &kmsg.HeartbeatResponse{ErrorCode: kerr.GroupAuthorizationFailed.Code}, nil
	}
	err := s.Groups.Heartbeat(r.Group, memberIdentity(r.MemberID, r.InstanceID), r.Generation)
	return &kmsg.HeartbeatResponse{ErrorCode: groupCode(err)}, nil
}

func (s *Server) leaveGroup(c *call, r *kmsg.LeaveGroupRequest) (kmsg.Response, error) {
	if !s.mayUseGroup(c, r.Group) {
		return &kmsg.LeaveGroupResponse{ErrorCode: kerr.GroupAuthorizationFailed.Code}, nil
	}
	var leaving []groups.Identity
	if r.Version < 3 {
		leaving = append(leaving, groups.Identity{MemberID: r.MemberID})
	}
	for _, m := range r.Members {
		leaving = append(leaving, memberIdentity(m.MemberID, m.InstanceID))
	}
	outcomes, err := s.Groups.Leave(r.Group, leaving)
	if err == nil && r.Version < 3 {
		err = outcomes[0]
	}
	reply := &kmsg.LeaveGroupResponse{ErrorCode: groupCode(err)}
	if err != nil {
		return reply, nil //nolint:nilerr // The reply carries it.
	}
	for i, m := range r.Members {
		reply.Members = append(reply.Members, kmsg.LeaveGroupResponseMember{
			MemberID: m.MemberID, InstanceID: m.InstanceID, ErrorCode: groupCode(outcomes[i]),
		})
	}
	return reply, nil
}
