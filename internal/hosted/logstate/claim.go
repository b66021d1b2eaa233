package logstate

import (
	"slices"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
)

// rememberedWrites bounds each list of write ids in a claim. A write that has
// been forgotten counts as another writer's, which loses no record.
const rememberedWrites = 32

// Claim is a directory's evidence that it wrote the newest state. It is kept in
// that directory, so it is lost or copied along with the records.
type Claim struct {
	// State is the last one that is known to be ours, or nil before the first.
	State *State `json:"state,omitempty"`
	// Proposed is the WriteID of the latest attempt to write the next state, and
	// ProposedBefore has those of earlier attempts. Any of them may land late.
	Proposed       ids.ID   `json:"proposed,omitzero"`
	ProposedBefore []ids.ID `json:"proposed_before,omitempty"`
	// Lost is true once another writer's state has been seen.
	Lost bool `json:"lost,omitempty"`
	// Elsewhere has the last WriteIDs that this directory left in other stores, so
	// that store.url can be changed back.
	Elsewhere []ids.ID `json:"elsewhere,omitempty"`
	// GivenUp is a start offset that was set only because a store lacked the older
	// records. The store that has them keeps those from DeletedBefore on.
	GivenUp       int64 `json:"given_up,omitempty"`
	DeletedBefore int64 `json:"deleted_before,omitempty"`
	// DeleteEnd is where the log ended when it was last asked to be deleted.
	DeleteEnd int64 `json:"delete_end,omitempty"`
	// Stored is an offset before which the bucket has had every record, so that readers may see those.
	Stored int64 `json:"stored,omitempty"`
	// Joined is true once State's Identity has been checked against the topic's record.
	Joined bool `json:"joined,omitempty"`
}

// Owning reports whether the directory is the log's writer, as far as it knows.
func (c Claim) Owning() bool { return c.State != nil && !c.Lost }

// Proposing notes a write before it is made. One id must never stand for two
// contents: a backup of this directory would take the later one for its own.
func (c Claim) Proposing(writeID ids.ID) Claim {
	c.ProposedBefore, c.Proposed = appendLatest(c.proposals(), rememberedWrites), writeID
	return c
}

// Accepting takes a state of our own writing as the newest. If that is the state
// which the claim already had, the proposals stay, since they may still land.
func (c Claim) Accepting(state *State) Claim {
	if c.proposed(state) {
		c.Proposed, c.ProposedBefore = ids.ID{}, nil
	}
	c.State, c.Lost = state, false
	return c
}

// LeavingStore remembers what was written to the store that was in use until now.
func (c Claim) LeavingStore() Claim {
	if c.State != nil && !slices.Contains(c.Elsewhere, c.State.WriteID) {
		c.Elsewhere = appendLatest(c.Elsewhere, rememberedWrites, append(c.proposals(), c.State.WriteID)...)
		c.Proposed, c.ProposedBefore = ids.ID{}, nil
	}
	return c
}

// Offsets takes the start from the state. The local log forgets its start when
// its checkpoint is deleted to get past damage.
func (c Claim) Offsets(local localog.Offsets) localog.Offsets {
	if c.State != nil {
		local.Start, local.LocalStart = c.State.StartOffset, max(local.LocalStart, c.State.StartOffset)
	}
	return local
}

func (c Claim) proposals() []ids.ID {
	if c.Proposed.IsZero() {
		return nil
	}
	return append(slices.Clone(c.ProposedBefore), c.Proposed)
}

func (c Claim) proposed(state *State) bool { return slices.Contains(c.proposals(), state.WriteID) }
