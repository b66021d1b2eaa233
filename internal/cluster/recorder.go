package cluster

import (
	"bytes"
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"log/slog"
	"math/rand/v2"
	"slices"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
)

const (
	// roundTimeout bounds the questions of one round. What was answered by then is recorded.
	roundTimeout = 2 * time.Minute
	// keepDeleted is how long a deleted topic stays in the snapshots at least, for segments that are copied late.
	keepDeleted = 24 * time.Hour
)

// Recorder keeps the bucket's snapshot current. It shares nothing with tiering but the store.
type Recorder struct {
	Client   *Client
	Stored   *Stored
	Interval time.Duration
	Log      *slog.Logger

	unknown map[ids.ID]bool
	health  atomic.Pointer[Health]
}

// Health is the outcome of a recorder's rounds.
type Health struct {
	// CheckedAt is when the snapshot was last known to match the cluster. It is zero before that.
	CheckedAt time.Time
	// Err is why the last round failed, wholly or in part.
	Err error
}

// Health makes no request.
func (r *Recorder) Health() Health { return *cmp.Or(r.health.Load(), &Health{}) }

// Run records until ctx ends.
func (r *Recorder) Run(ctx context.Context) {
	for ticks := time.Tick(r.Interval); ctx.Err() == nil; {
		began := time.Now()
		err := errkind.Catch(func() error { return r.round(ctx) })
		if ctx.Err() == nil {
			r.report(began, err)
		}
		select {
		case <-ticks:
		case <-ctx.Done():
		}
	}
}

func (r *Recorder) report(began time.Time, err error) {
	before := r.Health()
	now := Health{before.CheckedAt, err}
	switch {
	case err == nil:
		now.CheckedAt = began
		if before.Err != nil {
			r.Log.Info("the cluster is recorded again")
		}
	case before.Err != nil && before.Err.Error() == err.Error():
	case errors.Is(err, ErrOtherCluster):
		r.Log.Error("no snapshot is written, and two clusters' segments may mix", "error", err)
	default:
		r.Log.Warn("the cluster could not be recorded in full; tiering goes on", "error", err)
	}
	r.health.Store(&now)
}

func (r *Recorder) round(ctx context.Context) error {
	before, err := r.Stored.Read(ctx)
	if err != nil {
		return err
	}
	asking, cancel := context.WithTimeout(ctx, roundTimeout)
	defer cancel()
	o, err := r.Client.identify(asking)
	if err != nil {
		return err
	}
	if err := o.checkSame(before); err != nil || r.Stored.catalog.ReadOnly() {
		return err
	}
	now := time.Now()
	if before != nil && now.Sub(time.UnixMilli(before.TakenMs)).Abs() < r.Interval*3/4 {
		return nil // Another sidecar has just done this.
	}
	r.Client.observe(asking, o, before)
	next := o.merge(before, r.unknown, now.UnixMilli())
	r.unknown = o.unknown
	if before != nil && sameContent(next, *before) {
		return o.failure
	}
	next.TakenMs, next.IntervalMs, next.Topics = now.UnixMilli(), r.Interval.Milliseconds(), r.dropForgotten(ctx, next.Topics)
	if err := r.Stored.Write(ctx, next); !errors.Is(err, catalog.ErrConflict) {
		return cmp.Or(err, o.failure)
	}
	return o.failure
}

func sameContent(a, b Snapshot) bool {
	a.TakenMs, a.IntervalMs = b.TakenMs, b.IntervalMs
	one, _ := json.Marshal(a)
	other, _ := json.Marshal(b)
	return bytes.Equal(one, other)
}

// dropForgotten leaves out a deleted topic of which the bucket has nothing. It checks one in each
// round, so that orphans which stay cost one request however many they are.
func (r *Recorder) dropForgotten(ctx context.Context, topics []Topic) []Topic {
	var old []int
	for i, t := range topics {
		if !t.Live() && time.Since(time.UnixMilli(t.DeletedMs)) > keepDeleted {
			old = append(old, i)
		}
	}
	if len(old) == 0 {
		return topics
	}
	i := old[rand.IntN(len(old))]
	if has, err := r.Stored.catalog.HasObjects(ctx, topics[i].Name+"/"+topics[i].ID.String()+"/"); has || err != nil {
		return topics
	}
	return slices.Delete(topics, i, i+1)
}

// Look returns the cluster as it is now, for a command that must confirm what an older snapshot suggests.
func (c *Client) Look(ctx context.Context, before *Snapshot) (*Snapshot, error) {
	o, err := c.identify(ctx)
	if err == nil {
		err = o.checkSame(before)
	}
	if err != nil {
		return nil, err
	}
	c.lookUpAbsent(ctx, o, before)
	unknownBefore := o.unknown
	c.observe(ctx, o, before)
	now := o.merge(before, unknownBefore, time.Now().UnixMilli())
	now.TakenMs = time.Now().UnixMilli()
	return &now, nil
}
