package catalog

import (
	"context"
	"time"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/storeclient"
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
	trusted, rest := known.succeeded || complete, c.options.Interval()
	if want != indexed || !trusted {
		rest = min(rest, restPerPage)
	}
	if known.latest == nil || known.latest.Done() && time.Since(known.started)/time.Duration(max(known.pages, 1)) >= rest {
		known.attempts++
		known.latest = background.Start(c.work, func(ctx context.Context) (*LogState, error) { return c.readScope(ctx, s, known) })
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
	if known.started, known.pages = started, pages; err == nil {
		known.succeeded, known.state = true, state
	}
	return state, err
}

// expire makes the next question about a partition read it again.
func (c *Catalog) expire(p ids.Partition) {
	c.mu.Lock()
	defer c.mu.Unlock()
	c.scopes.Remove(scopeOf(p))
}
