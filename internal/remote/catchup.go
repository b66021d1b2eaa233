package remote

import (
	"context"
	"time"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/metadata"
)

const (
	rememberedScopes = 20_000
	// restPerPage bounds what repeated questions cost: a scope is not listed again
	// until this long has passed for each page that it took.
	restPerPage = 200 * time.Millisecond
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
)

// catchUp is what is known of one scope. The tier's lock guards it.
type catchUp struct {
	generation int64
	latest     *background.Result[*LogState]
	attempts   int
	// The rest comes from the last attempt that ended, or that succeeded.
	started   time.Time
	pages     int
	succeeded bool
	state     *LogState
}

// catchUp brings the metadata of a scope up to date. For a partition it returns
// the state of the hosted log of that name, if one is known.
func (t *Tier) catchUp(ctx context.Context, s scope, want freshness) (*LogState, error) {
	complete := t.meta.Complete()
	t.mu.Lock()
	c, ok := t.scopes.Get(s)
	if !ok || c.generation != t.meta.Generation() {
		c = &catchUp{generation: t.meta.Generation()}
		t.scopes.Add(s, c)
	}
	trusted, rest := c.succeeded || complete, t.options.Interval()
	if want != indexed || !trusted {
		rest = min(rest, restPerPage)
	}
	if c.latest == nil || c.latest.Done() && time.Since(c.started)/time.Duration(max(c.pages, 1)) >= rest {
		c.attempts++
		c.latest = background.Start(t.work, func(ctx context.Context) (*LogState, error) { return t.readScope(ctx, s, c) })
	}
	latest, first, state := c.latest, c.attempts == 1, c.state
	t.mu.Unlock()

	switch {
	case want == current || !trusted:
		state, err := latest.Wait(ctx)
		if err == nil && c.generation != t.meta.Generation() {
			err = metadata.ErrDamaged
		}
		return state, err
	case (want == recent || first) && !t.options.Health.down():
		soon, cancel := context.WithTimeout(ctx, patience)
		defer cancel()
		if newer, err := latest.Wait(soon); err == nil {
			return newer, nil
		}
	}
	return state, ctx.Err()
}

func (t *Tier) readScope(ctx context.Context, s scope, c *catchUp) (state *LogState, err error) {
	started, pages := time.Now(), 0
	switch {
	case s.onePartition:
		state, pages, err = t.crawlPartition(ctx, ids.Partition{Topic: s.topic, Number: s.partition})
	case s.topic != "":
		pages, err = t.newCrawl(s.topic + "/").toEnd(ctx)
	default:
		pages, err = t.crawlAll(ctx)
	}
	t.mu.Lock()
	defer t.mu.Unlock()
	if c.started, c.pages = started, pages; err == nil {
		c.succeeded, c.state = true, state
	}
	return state, err
}

// expire makes the next question about a partition read it again.
func (t *Tier) expire(p ids.Partition) {
	t.mu.Lock()
	defer t.mu.Unlock()
	t.scopes.Remove(scopeOf(p))
}
