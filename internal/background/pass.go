package background

import (
	"context"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/tiercel/tiercel/internal/errkind"
)

// Pass is repeatable work that never overlaps itself. It holds no goroutine
// between runs, and after a failure runs again by itself, ever more rarely.
type Pass struct {
	group  *Group
	work   func(context.Context) error
	report func(error)

	mu             sync.Mutex
	running, again bool
	delays         *backoff.ExponentialBackOff
	retry          *time.Timer
	err            error
}

// NewPass returns a pass that tells report the outcome of each run.
func NewPass(group *Group, work func(context.Context) error, report func(error)) *Pass {
	return &Pass{group: group, work: work, report: report, delays: backoff.NewExponentialBackOff()}
}

// Kick has the work run soon, starting after this call.
func (p *Pass) Kick() {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.again = true; !p.running && p.group.ctx.Err() == nil {
		p.running = true
		p.group.Go(p.run)
	}
}

// Err returns the outcome of the last run.
func (p *Pass) Err() error {
	p.mu.Lock()
	defer p.mu.Unlock()
	return p.err
}

func (p *Pass) run(ctx context.Context) {
	var err error
	for p.goOn(ctx, err) {
		err = errkind.Catch(func() error { return p.work(ctx) })
		if ctx.Err() == nil {
			p.mu.Lock()
			p.err = err
			p.mu.Unlock()
			p.report(err)
		}
	}
}

func (p *Pass) goOn(ctx context.Context, last error) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.retry != nil {
		p.retry.Stop()
	}
	if p.running, p.again = p.again && ctx.Err() == nil, false; p.running {
		return true
	}
	if last == nil {
		p.delays.Reset()
	} else if ctx.Err() == nil {
		p.retry = time.AfterFunc(p.delays.NextBackOff(), p.Kick)
	}
	return false
}
