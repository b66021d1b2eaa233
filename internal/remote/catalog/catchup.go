package catalog

import (
	"context"
	"errors"
	"time"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/metadata"
)

const (
	rememberedScopes = 20_000
	// pausePerPage bounds what repeated questions cost: a scope is not listed again
	// until this long has passed for each page that its last listing took.
	pausePerPage = 200 * time.Millisecond
)

// scope is part of the bucket. The zero scope is all of it.
type scope struct {
	topic string
	// partition counts only with onePartition.
	partition    int32
	onePartition bool
}

func scopeOf(p ids.Partition) scope { return scope{p.Topic, p.Number, true} }

// freshness is how far the metadata may lag the bucket for an answer.
type freshness int

const (
	// indexed needs a scope to have been read once. It is for answers that find
	// what was asked for.
	indexed freshness = iota
	// recent reads the scope again if the store answers soon.
	recent
	// current reads it again or fails. It comes before saying "there is none".
	current
	// following is current for a reader that waits at the end, and so can share a slower check.
	following
)

// catchUp is what is known of one scope. The catalog's mutex guards it.
type catchUp struct {
	generation int64
	latest     *background.Result[*LogState]
	attempts   int
	// The rest comes from the last attempt that ended, or that succeeded.
	started   time.Time
	pages     int
	succeeded bool
	state     *LogState
	// confirmed is the last time at which state is known to have been the newest.
	confirmed  time.Time
	confirming *background.Result[struct{}]
	follower   follower
}

// catchUp brings the metadata of a scope up to date. For a partition it returns
// the state of the hosted log of that name, if one is known.
func (c *Catalog) catchUp(ctx context.Context, s scope, want freshness) (*LogState, error) {
	complete := c.meta.Complete()
	c.mu.Lock()
	known, ok := c.scopes.Get(s)
	if !ok || known.generation != c.meta.Generation() {
		known = &catchUp{generation: c.meta.Generation()}
		c.scopes.Add(s, known)
	}
	trusted, pause := known.succeeded || complete, c.options.Interval()
	if want != indexed || !trusted {
		pause = min(pause, pausePerPage)
	}
	due := time.Since(known.started)/time.Duration(max(known.pages, 1)) >= pause
	if known.latest == nil || known.latest.Done() && due {
		known.attempts++
		known.latest = background.Start(c.work, func(ctx context.Context) (*LogState, error) {
			return c.readScope(ctx, s, known)
		})
	}
	latest, first, state := known.latest, known.attempts == 1, known.state
	c.mu.Unlock()

	switch {
	case want == current || !trusted:
		state, err := latest.Wait(ctx)
		if err == nil && known.generation != c.meta.Generation() {
			err = metadata.ErrDamaged
		}
		return state, err
	case (want == recent || first) && !c.options.Health.Down():
		soon, cancel := context.WithTimeout(ctx, storeclient.ShortTimeout)
		defer cancel()
		if newer, err := latest.Wait(soon); err == nil {
			return newer, nil
		}
	}
	return state, ctx.Err()
}

// catchUpWithState is catchUp for a reader of a partition. It bounds how stale a
// hosted log can be: a state that is older than one background interval is used
// only once a LIST has shown that it is still the newest, or if the store does not answer.
func (c *Catalog) catchUpWithState(ctx context.Context, p ids.Partition, want freshness) (*LogState, error) {
	if want == following {
		return c.follow(ctx, p)
	}
	state, err := c.catchUp(ctx, scopeOf(p), want)
	if err != nil || !state.Live() || want == current || c.options.Health.Down() {
		return state, err
	}
	c.mu.Lock()
	known, ok := c.scopes.Peek(scopeOf(p))
	if !ok || known.state == nil {
		c.mu.Unlock()
		return c.catchUp(ctx, scopeOf(p), current)
	}
	state = known.state
	if time.Since(known.confirmed) <= c.options.Interval() {
		c.mu.Unlock()
		return state, nil
	}
	if known.confirming == nil || known.confirming.Done() {
		known.confirming = background.Start(c.work, func(ctx context.Context) (struct{}, error) {
			return struct{}{}, c.confirm(ctx, p, known, state)
		})
	}
	confirming := known.confirming
	c.mu.Unlock()

	soon, cancel := context.WithTimeout(ctx, storeclient.ShortTimeout)
	defer cancel()
	if _, err := confirming.Wait(soon); errors.Is(err, ErrConflict) {
		return c.catchUp(ctx, scopeOf(p), current)
	}
	return state, ctx.Err()
}

func (c *Catalog) confirm(ctx context.Context, p ids.Partition, known *catchUp, state *LogState) error {
	started := time.Now()
	err := c.CheckState(ctx, p, state.Number)
	if errors.Is(err, ErrConflict) {
		c.expire(p)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	if err == nil && known.state == state {
		known.confirmed = started
	}
	return err
}

func (c *Catalog) readScope(ctx context.Context, s scope, known *catchUp) (state *LogState, err error) {
	started, pages := time.Now(), 0
	switch {
	case s.onePartition:
		state, pages, err = c.crawlPartition(ctx, ids.Partition{Topic: s.topic, Number: s.partition})
	case s.topic != "":
		pages, err = c.newCrawl(s.topic + "/").toEnd(ctx)
	default:
		pages, err = c.crawlAll(ctx)
	}
	c.mu.Lock()
	defer c.mu.Unlock()
	known.started, known.pages = started, pages
	if err == nil {
		known.succeeded, known.state, known.confirmed = true, state, started
	}
	return state, err
}

// expire makes the next question about a partition read it again.
func (c *Catalog) expire(p ids.Partition) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.scopes.Remove(scopeOf(p))
}
