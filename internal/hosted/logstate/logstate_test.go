package logstate

import (
	"errors"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
)

// The model in package hosted tests these decisions together. Here are the cases
// that it does not reach: time, other stores, and the limits of lists.

func TestJudge(t *testing.T) {
	topic, ours, proposed, left := ids.NewID(), ids.NewID(), ids.NewID(), ids.NewID()
	state := func(number int64, writeID ids.ID, end int64) *State {
		return &State{
			Number: number, WriteID: writeID, TopicID: topic, Epochs: ids.History{{}}, HighestTieredOffset: end - 1,
		}
	}
	claim := Claim{State: state(5, ours, 10), Elsewhere: []ids.ID{left}, DeleteEnd: 25}.
		Proposing(proposed).Proposing(ids.NewID())
	local := Local{
		TopicID: topic, Offsets: localog.Offsets{LocalStart: 10, End: 25},
		Segments: []localog.SegmentInfo{{BaseOffset: 10}, {BaseOffset: 20}},
	}
	for name, c := range map[string]struct {
		newest *State
		want   Verdict
	}{
		"our state":                     {claim.State, Accept},
		"an earlier attempt, late":      {state(6, proposed, 20), Accept},
		"our id, and another's segment": {state(6, proposed, 22), Lose},
		"another writer":                {state(6, ids.NewID(), 20), Lose},
		"an empty store":                {nil, Publish},
		"a store from a backup":         {state(3, ids.NewID(), 5), Rewrite},
		"that, adopted since":           {new(state(3, ids.NewID(), 5).AdoptedAt(5)), Lose},
		"a store that we left":          {state(9, left, 10), Return},
		"our delete":                    {new(state(6, proposed, 10).AsDeleted()), Erase},
		"another's delete":              {new(state(6, ids.NewID(), 10).AsDeleted()), SetAside},
	} {
		assert.Equal(t, c.want, Judge(claim, local, c.newest), name)
	}
}

func TestAClaimStaysSmall(t *testing.T) {
	var c Claim
	for range 100 {
		c = c.Proposing(ids.NewID())
	}
	assert.Len(t, c.ProposedBefore, rememberedWrites)
	c.State = &State{WriteID: ids.NewID()}
	assert.Len(t, c.LeavingStore().Elsewhere, rememberedWrites)
	assert.Contains(t, c.LeavingStore().Elsewhere, c.State.WriteID)
}

func TestExpire(t *testing.T) {
	now, unseen := time.UnixMilli(1000), errors.New("unseen")
	log := []Extent{{10, 5, 100, false}, {20, 5, 900, false}, {30, 5, 200, false}, {35, 5, 300, true}}
	for name, c := range map[string]struct {
		limits Retention
		seen   int
		start  int64
		roll   bool
	}{
		"a recent segment protects later ones": {Retention{500, -1}, 4, 10, false},
		"the active segment is sealed first":   {Retention{50, -1}, 4, 30, true},
		"the rest is exactly the limit":        {Retention{-1, 10}, 4, 20, false},
		"the rest would be too small":          {Retention{-1, 11}, 4, 10, false},
		"a partial view, by time":              {Retention{50, -1}, 2, 0, false},
		"a partial view, by size":              {Retention{-1, 0}, 2, 0, false},
	} {
		start, roll, err := c.limits.Expire(func(yield func(Extent, error) bool) {
			for _, e := range log[:c.seen] {
				if !yield(e, nil) {
					return
				}
			}
			if c.seen < len(log) {
				yield(Extent{}, unseen)
			}
		}, 100, now)
		require.Equal(t, c.seen < len(log), errors.Is(err, unseen), name)
		assert.Equal(t, []any{c.start, c.roll}, []any{start, roll}, name)
	}
}

func TestOnlyOldTieredSegmentsAreReleasable(t *testing.T) {
	segments := []localog.SegmentInfo{
		{NextOffset: 10, MaxTimestamp: 100, LastWritten: time.UnixMilli(900), Synced: true},
		{NextOffset: 20, MaxTimestamp: 9000, LastWritten: time.UnixMilli(200), Synced: true}, // dated in the future
		{NextOffset: 30, MaxTimestamp: -1, LastWritten: time.UnixMilli(900), Synced: true},
	}
	limits, now := Retention{Ms: 500, Bytes: -1}, time.UnixMilli(1000)
	assert.Equal(t, segments[:2], limits.Releasable(State{HighestTieredOffset: 29}, segments, now))
	assert.Equal(t, segments[:1], limits.Releasable(State{HighestTieredOffset: 18}, segments, now))
}
