package groups

import "errors"

// The refusals of Kafka's group protocol. Any other error means that the offsets file could not be written.
var (
	// ErrInvalidGroupID means that the group's id is too long, or empty where the protocol needs one.
	ErrInvalidGroupID = errors.New("invalid group id")
	// ErrInvalidSessionTimeout means that the session timeout is outside the allowed range.
	ErrInvalidSessionTimeout = errors.New("invalid session timeout")
	// ErrInconsistentProtocol means that the member shares no protocol with the rest of the group.
	ErrInconsistentProtocol = errors.New("inconsistent group protocol")
	// ErrMemberIDRequired means that the client must join again with the id that it was just given.
	ErrMemberIDRequired = errors.New("member id required")
	// ErrUnknownMember means that the client is not, or is no longer, a member.
	ErrUnknownMember = errors.New("unknown member id")
	// ErrFencedInstance means that another client has joined with the same instance id.
	ErrFencedInstance = errors.New("fenced instance id")
	// ErrIllegalGeneration means that the client has missed a rebalance.
	ErrIllegalGeneration = errors.New("illegal generation")
	// ErrRebalancing means that the member must take part in a rebalance first.
	ErrRebalancing = errors.New("rebalance in progress")
	// ErrGroupNotFound means that there is no such group.
	ErrGroupNotFound = errors.New("no such group")
	// ErrNotEmpty means that the group has members.
	ErrNotEmpty = errors.New("the group has members")
	// ErrSubscribed means that a member still reads the topic.
	ErrSubscribed = errors.New("the group is subscribed to the topic")
	// ErrTooManyMembers means that a join would pass a limit on groups, members or their memory.
	ErrTooManyMembers = errors.New("no room for another member")
	// ErrTooLarge means that a member's metadata or an assignment is over its limit.
	ErrTooLarge = errors.New("too large")
	// ErrTooManyOffsets means that a commit would pass a limit on groups, offsets or their memory.
	ErrTooManyOffsets = errors.New("no room for more offsets")
	// ErrMetadataTooLarge means that the text committed with an offset is longer than MaxCommitMetadataBytes.
	ErrMetadataTooLarge = errors.New("the offset's metadata is too large")
	// ErrClosed means that the sidecar is shutting down.
	ErrClosed = errors.New("the group coordinator is closed")
)

// ErrDamaged means that the offsets file does not hold what was written to it.
var ErrDamaged = errors.New("the offsets file is damaged")
