package logstate

import (
	"slices"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
)

// Local is a log on the disk at one moment.
type Local struct {
	TopicID ids.ID
	localog.Offsets
	// Segments ends with the active one.
	Segments []localog.SegmentInfo
	Epochs   []localog.EpochStart
}

// Empty reports whether there is no record on the disk.
func (l Local) Empty() bool { return l.LocalStart == l.End }

// History gives every offset an epoch, also those before the first epoch known.
func (l Local) History() ids.History {
	var history ids.History
	for _, e := range l.Epochs {
		history = append(history, ids.EpochStart(e))
	}
	if len(history) == 0 || history[0].Epoch > 0 && history[0].Offset > l.LocalStart {
		return append(ids.History{{}}, history...)
	}
	history[0].Offset = 0
	return history
}

// couldHaveWritten reports whether the local log reaches the offsets that a state
// adds to the one before it. It may not if the directory was copied while in use,
// or if an earlier release wrote the claim: those use one WriteID for all attempts.
func (l Local) couldHaveWritten(state, before *State) bool {
	end := state.HighestTieredOffset + 1
	if before == nil || end <= max(before.End(), l.Segments[0].BaseOffset) {
		return state.StartOffset <= l.End
	}
	startsThere := func(s localog.SegmentInfo) bool { return s.BaseOffset == end }
	return state.StartOffset <= l.End && slices.ContainsFunc(l.Segments, startsThere)
}

// Verdict is what a directory must do to agree with the bucket.
type Verdict int

const (
	// Lose means that the log has another writer. Its files stay, and it takes no appends.
	Lose Verdict = iota
	// Accept means that the newest state is ours.
	Accept
	// Publish means that the store does not have the log: it is new, restored,
	// or comes from another store.
	Publish
	// Rewrite means that the store has lost our latest states, and nobody has written since.
	Rewrite
	// Return means that the newest state is one that we left here before using another store.
	Return
	// Discard means that a creation or adoption lost a race or was cut short, and left no record.
	Discard
	// Erase means that the log is deleted, and its files go.
	Erase
	// SetAside means that the log is deleted, but its files are kept under another name.
	SetAside
	// LeaveAlone means that a directory without a claim has the id of a deleted log.
	LeaveAlone
)

// Judge compares a directory with the bucket's newest state, which may be nil.
func Judge(c Claim, local Local, newest *State) Verdict {
	switch {
	case newest.HasDeleted(local.TopicID):
		return judgeDeleted(c, local, newest)
	case !newest.Live() && !c.Lost:
		return Publish
	case !newest.Live():
		return Lose
	case c.State != nil && newest.WriteID == c.State.WriteID,
		c.proposed(newest) && local.couldHaveWritten(newest, c.State):
		return Accept
	case c.Owning() && slices.Contains(c.Elsewhere, newest.WriteID):
		return Return
	case c.Owning() && newest.TopicID == c.State.TopicID && newest.Number < c.State.Number &&
		slices.Equal(newest.Epochs, c.State.Epochs):
		return Rewrite
	case c.State == nil && local.Empty():
		return Discard
	}
	return Lose
}

// judgeDeleted destroys records only if this directory asked for the delete. Any
// other may be a backup that someone has just put here. It also spares what was
// appended after a delete that seemed to have failed.
func judgeDeleted(c Claim, local Local, newest *State) Verdict {
	switch {
	case local.Empty(), c.proposed(newest) && local.End <= c.DeleteEnd:
		return Erase
	case c.State == nil:
		return LeaveAlone
	}
	return SetAside
}

// Rewritten is the state to write after the verdict Rewrite. The store may have
// lost segments too, so those that are still on the disk are copied again.
func Rewritten(c Claim, local Local, newest *State) State {
	next := *c.State
	notOnDisk := local.Segments[0].BaseOffset - 1
	next.HighestTieredOffset = min(next.HighestTieredOffset, max(newest.HighestTieredOffset, notOnDisk))
	return next
}

// Returned is the state to write after the verdict Return. It brings back the
// records that were given up only because the other store lacked them.
func Returned(c Claim, newest *State) State {
	next, start := *newest, c.State.StartOffset
	if start == c.GivenUp {
		start = c.DeletedBefore
	}
	next.StartOffset = max(next.StartOffset, start)
	return next
}
