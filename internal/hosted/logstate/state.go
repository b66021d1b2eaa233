// Package logstate decides who owns a hosted log, what is copied to the bucket
// and what may be deleted. It does no I/O and reads no clock: package hosted and
// the catalog gather the facts, ask here, and carry out the answer.
//
// A log's State is in the bucket. A Claim is in the log's directory, and shows
// which states that directory wrote. Values are never changed in place, so they
// can be shared between goroutines.
package logstate

import (
	"maps"
	"math"
	"reflect"
	"slices"
	"strings"

	"github.com/tiercel/tiercel/internal/ids"
)

// rememberedDeletes is how many deleted logs of one name a state lists.
const rememberedDeletes = 32

// State is what the bucket knows of a hosted log. States form a numbered series.
// Each is created only if absent, so of two writers only one can go on.
type State struct {
	Number int64 `json:"number"`
	// WriteID lets a writer recognize its own write after a crash or a lost reply.
	WriteID ids.ID `json:"write_id"`
	// TopicID is the id in the keys of this log's segments.
	TopicID ids.ID `json:"topic_id"`
	// Identity is the ID of the log's Topic. Earlier releases leave it out.
	Identity ids.ID `json:"topic_identity,omitzero"`
	Owner    string `json:"owner"`
	// Epochs gains an entry with each adoption. That keeps the segments which a
	// former owner copies late out of the log.
	Epochs              ids.History       `json:"leader_epochs"`
	StartOffset         int64             `json:"start_offset"`
	HighestTieredOffset int64             `json:"highest_tiered_offset"`
	Overrides           map[string]string `json:"overrides,omitempty"`
	// TailOverrides are the settings of the tail. Earlier releases would refuse them among the Overrides.
	TailOverrides map[string]string `json:"tail_overrides,omitempty"`
	// Journal names the journal that may hold the log's tail, and that an adopter must fence.
	// Once set, it stays for as long as the epoch lasts.
	Journal ids.ID `json:"journal,omitzero"`
	// RemoteAck is true while the log has remote.tail.ack, from whatever setting.
	RemoteAck bool `json:"remote_ack,omitempty"`
	// Retention is the total retention that was in force, from whatever setting.
	Retention Retention `json:"retention"`
	// Deleted lists the TopicID of the latest logs of this name that were deleted.
	Deleted []ids.ID `json:"deleted_topic_ids,omitempty"`
}

// Live reports whether there is a log. s may be nil.
func (s *State) Live() bool { return s != nil && !s.HasDeleted(s.TopicID) }

// HasDeleted reports whether the log with that id was deleted. s may be nil.
func (s *State) HasDeleted(topicID ids.ID) bool {
	return s != nil && slices.Contains(s.Deleted, topicID)
}

// End is the offset at which readers of the bucket stop. A segment beyond it may
// have a manifest, but an adoption can still give its offsets to other records.
func (s State) End() int64 { return max(s.HighestTieredOffset+1, s.StartOffset) }

// Epoch is the owner's leader epoch.
func (s State) Epoch() int32 { return s.Epochs[len(s.Epochs)-1].Epoch }

// WithSettings records a topic's altered settings.
func (s State) WithSettings(altered map[string]string) State {
	s.Overrides, s.TailOverrides = maps.Clone(altered), nil
	for key, value := range altered {
		if strings.HasPrefix(key, "remote.tail.") {
			if s.TailOverrides == nil {
				s.TailOverrides = map[string]string{}
			}
			s.TailOverrides[key] = value
			delete(s.Overrides, key)
		}
	}
	return s
}

// Settings returns the topic's altered settings.
func (s State) Settings() map[string]string {
	all := map[string]string{}
	maps.Copy(all, s.Overrides)
	maps.Copy(all, s.TailOverrides)
	return all
}

// TailFloor returns the offset before which the tail that an owner wrote in one epoch is no longer
// needed. A fence alone frees nothing: the adopter may not have read the tail yet. s may be nil.
func (s *State) TailFloor(topicID ids.ID, epoch int32) int64 {
	switch {
	case s == nil, s.Live() && s.TopicID == topicID && s.Epoch() < epoch:
		return 0
	case !s.Live(), s.TopicID != topicID, s.Epoch() > epoch:
		return math.MaxInt64
	}
	return s.End()
}

// Equal reports whether two states say the same.
func (s State) Equal(other State) bool {
	if len(s.Overrides)+len(other.Overrides) == 0 {
		s.Overrides = other.Overrides
	}
	return reflect.DeepEqual(s, other)
}

// First describes a local log to a store that does not have it. before is the
// store's newest state of that name, or nil.
func First(before *State, local Local) State {
	first := State{
		TopicID: local.TopicID, Epochs: local.History(),
		StartOffset: local.LocalStart, HighestTieredOffset: local.Segments[0].BaseOffset - 1,
	}
	if before != nil {
		first.Number, first.Deleted = before.Number, before.Deleted
	}
	return first
}

// TieredUntil records that the bucket has the segments before end.
func (s State) TieredUntil(end int64) State {
	s.HighestTieredOffset = max(s.HighestTieredOffset, end-1)
	return s
}

// StartingAt deletes the records before start. Segments that go whole count as
// tiered, so that the next one to be copied begins right after HighestTieredOffset.
func (s State) StartingAt(start int64, local Local) State {
	if start <= s.StartOffset {
		return s
	}
	s.StartOffset = start
	for _, segment := range local.Segments {
		if segment.BaseOffset <= start {
			s = s.TieredUntil(segment.BaseOffset)
		}
	}
	return s
}

// AdoptedAt starts a new owner's epoch at end, and gives up all records from there on.
func (s State) AdoptedAt(end int64) State {
	s.Epochs = append(s.Epochs.Until(end), ids.EpochStart{Epoch: s.Epoch() + 1, Offset: end})
	s.HighestTieredOffset, s.Journal = end-1, ids.ID{}
	return s
}

// AsDeleted ends the log.
func (s State) AsDeleted() State {
	s.Deleted = appendLatest(s.Deleted, rememberedDeletes, s.TopicID)
	return s
}

// appendLatest returns a new list, of at most the last limit ids.
func appendLatest(list []ids.ID, limit int, more ...ids.ID) []ids.ID {
	list = slices.Concat(list, more)
	return list[max(len(list)-limit, 0):]
}
