package kafkaapi

import (
	"strings"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/groups"
)

func init() {
	offer(api{key: kmsg.DescribeGroups, newest: 5}, (*Server).describeGroups)
	offer(api{key: kmsg.ListGroups, newest: 4}, (*Server).listGroups)
	offer(api{key: kmsg.DeleteGroups, newest: 2}, (*Server).deleteGroups)
}

// groupOperations are what the right to read a group allows, in Kafka's terms.
const groupOperations = 1<<kmsg.ACLOperationRead | 1<<kmsg.ACLOperationDelete | 1<<kmsg.ACLOperationDescribe

func (s *Server) describeGroups(c *call, r *kmsg.DescribeGroupsRequest) (kmsg.Response, error) {
	reply := kmsg.NewPtrDescribeGroupsResponse()
	inherited := s.inheritedGroups(c)
	for _, id := range distinct(r.Groups) {
		described := s.describeGroup(c, id, r.IncludeAuthorizedOperations)
		if described.State == string(groups.Dead) && inherited[id] {
			described.State = string(groups.Empty)
		}
		reply.Groups = append(reply.Groups, described)
	}
	return reply, nil
}

func (s *Server) describeGroup(c *call, id string, withOperations bool) kmsg.DescribeGroupsResponseGroup {
	reply := kmsg.NewDescribeGroupsResponseGroup()
	reply.Group = id
	if !s.mayUseGroup(c, id) {
		reply.ErrorCode = kerr.GroupAuthorizationFailed.Code
		return reply
	}
	if withOperations {
		reply.AuthorizedOperations = groupOperations
	}
	group := s.Groups.Describe(id)
	reply.State, reply.ProtocolType, reply.Protocol = string(group.State), group.ProtocolType, group.Protocol
	for _, m := range group.Members {
		reply.Members = append(reply.Members, kmsg.DescribeGroupsResponseGroupMember{
			MemberID: m.MemberID, InstanceID: nullIfEmpty(m.InstanceID), ClientID: m.ClientID, ClientHost: m.ClientHost,
			ProtocolMetadata: m.Metadata, MemberAssignment: m.Assignment,
		})
	}
	return reply
}

func (s *Server) listGroups(c *call, r *kmsg.ListGroupsRequest) (kmsg.Response, error) {
	wanted := map[string]bool{}
	for _, state := range r.StatesFilter {
		wanted[strings.ToLower(strings.TrimSpace(state))] = true
	}
	reply := kmsg.NewPtrListGroupsResponse()
	all, inherited := s.Groups.List(), s.inheritedGroups(c)
	for _, group := range all {
		delete(inherited, group.ID)
	}
	for id := range inherited {
		all = append(all, groups.Summary{ID: id, State: groups.Empty})
	}
	for _, group := range all {
		state := string(group.State)
		if c.rights.Group(auth.Read, group.ID) && (len(wanted) == 0 || wanted[strings.ToLower(state)]) {
			reply.Groups = append(reply.Groups, kmsg.ListGroupsResponseGroup{
				Group: group.ID, ProtocolType: group.ProtocolType, GroupState: state,
			})
		}
	}
	return reply, nil
}

func (s *Server) deleteGroups(c *call, r *kmsg.DeleteGroupsRequest) (kmsg.Response, error) {
	reply := kmsg.NewPtrDeleteGroupsResponse()
	answer := func(id string, code int16) {
		reply.Groups = append(reply.Groups, kmsg.DeleteGroupsResponseGroup{Group: id, ErrorCode: code})
	}
	var allowed []string
	for _, id := range distinct(r.Groups) {
		if s.mayUseGroup(c, id) {
			allowed = append(allowed, id)
		} else {
			answer(id, kerr.GroupAuthorizationFailed.Code)
		}
	}
	for i, err := range s.Groups.Delete(allowed) {
		answer(allowed[i], groupCode(err))
	}
	return reply, nil
}
