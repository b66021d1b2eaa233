package groups

import (
	"fmt"
	"time"
)

// MaxCommitMetadataBytes limits the text committed with an offset, as Kafka's offset.metadata.max.bytes does.
const MaxCommitMetadataBytes = 4096

// These are Kafka's defaults.
const (
	minSessionTimeout = 6 * time.Second
	maxSessionTimeout = 30 * time.Minute
	// newMemberTimeout removes a member whose first join is still unanswered; its client has probably given up.
	newMemberTimeout = 5 * time.Minute
	expiryInterval   = 10 * time.Minute
)

const (
	// maxNameBytes limits a group id, an instance id, and the type and name of a protocol.
	maxNameBytes = 1024
	maxProtocols = 32
	// maxMetadataBytes limits the metadata of all of a member's protocols together.
	maxMetadataBytes   = 1 << 20
	maxAssignmentBytes = 1 << 20

	// The overheads estimate the memory that an entry takes beside its text.
	memberOverhead   = 1024
	protocolOverhead = 128
	offsetOverhead   = 256
)

// limits are the bounds that tests lower. Pending members count as members.
type limits struct {
	groups          int
	membersPerGroup int
	members         int
	memberBytes     int64
	offsetsPerGroup int
	offsetBytes     int64
}

var defaultLimits = limits{
	groups:          10_000,
	membersPerGroup: 1000,
	members:         10_000,
	memberBytes:     64 << 20,
	offsetsPerGroup: 100_000,
	offsetBytes:     64 << 20,
}

// refuse returns an error of the given kind, and logs its cause, since Kafka's replies carry only a code.
func (c *Coordinator) refuse(kind error, group, format string, args ...any) error {
	err := fmt.Errorf("%w: %s", kind, fmt.Sprintf(format, args...))
	c.logRefusal.Do(func() { c.log.Warn("refused a consumer group's request", "group", group, "error", err) })
	return err
}

func (g *group) checkRoomForMember() error {
	c := g.coordinator
	if len(g.members)+len(g.pending) >= c.limits.membersPerGroup {
		return c.refuse(ErrTooManyMembers, g.id, "a group may have %d members", c.limits.membersPerGroup)
	}
	if c.members >= c.limits.members {
		return c.refuse(ErrTooManyMembers, g.id, "all groups together may have %d members", c.limits.members)
	}
	return nil
}

func (g *group) checkMemberBytes(kind error, growth int64) error {
	c := g.coordinator
	if growth > 0 && c.memberBytes+growth > c.limits.memberBytes {
		return c.refuse(kind, g.id, "the metadata and assignments of all members may take %d bytes", c.limits.memberBytes)
	}
	return nil
}
