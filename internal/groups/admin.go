package groups

import (
	"slices"
	"strings"
)

// Summary is a group's entry in a list.
type Summary struct {
	ID           string
	State        State
	ProtocolType string
}

// Description is a group with its members. Only a stable group shows its protocol and metadata. During a
// rebalance, members show the assignments that they had before it.
type Description struct {
	Summary
	Protocol string
	Members  []Member
}

// Member describes a member. Its Metadata is that of the group's protocol.
type Member struct {
	Identity
	ClientID, ClientHost string
	Metadata, Assignment []byte
}

func (g *group) summary() Summary {
	return Summary{ID: g.id, State: g.state, ProtocolType: g.protocolType}
}

// List returns every group, in order of id.
func (c *Coordinator) List() []Summary {
	c.mu.Lock()
	list := make([]Summary, 0, len(c.groups))
	for _, g := range c.groups {
		list = append(list, g.summary())
	}
	c.mu.Unlock()
	slices.SortFunc(list, func(a, b Summary) int { return strings.Compare(a.ID, b.ID) })
	return list
}

// Describe describes a group. One that does not exist is Dead.
func (c *Coordinator) Describe(id string) Description {
	c.mu.Lock()
	defer c.mu.Unlock()
	g := c.groups[id]
	if g == nil {
		return Description{Summary: Summary{ID: id, State: Dead}}
	}
	description := Description{Summary: g.summary(), Members: g.describeMembers(g.state == Stable)}
	for i, m := range description.Members {
		description.Members[i].Assignment = g.members[m.MemberID].assignment
	}
	if g.state == Stable {
		description.Protocol = g.protocol
	}
	return description
}

func (g *group) describeMembers(withMetadata bool) (members []Member) {
	for _, m := range g.membersByArrival() {
		described := Member{Identity: Identity{m.id, m.instanceID}, ClientID: m.clientID, ClientHost: m.clientHost}
		if withMetadata {
			described.Metadata = m.metadata(g.protocol)
		}
		members = append(members, described)
	}
	return members
}

// Delete removes groups that have no members, with their offsets, and returns the outcome for each.
func (c *Coordinator) Delete(groups []string) []error {
	outcomes, writes := make([]error, len(groups)), make([]*write, len(groups))
	c.mu.Lock()
	for i, id := range groups {
		writes[i], outcomes[i] = c.startDelete(id)
	}
	c.mu.Unlock()
	for i, w := range writes {
		if w != nil {
			outcomes[i] = w.wait()
		}
	}
	return outcomes
}

func (c *Coordinator) startDelete(id string) (*write, error) {
	g, err := c.find(id, ErrGroupNotFound)
	if err != nil {
		return nil, err
	}
	if g.state != Empty {
		return nil, ErrNotEmpty
	}
	for pending := range g.pending {
		g.removePending(pending)
	}
	return g.enqueue(&write{change: change{drop: true}}), nil
}
