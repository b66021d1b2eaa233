package background

import (
	"context"
	"sync"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/tiercel/tiercel/internal/errkind"
)

// Pass is repeatable work of which only one run is active at a time. It holds no goroutine between runs. A failed run
// is retried with exponential backoff.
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

// Kick makes sure that a run starts after this call. Kicks during a run are merged into one further run.
func (p *Pass) Kick() {
	p.mu.Lock()
	defer p.mu.Unlock()
	p.again = true
	if !p.running && p.group.ctx.Err() == nil {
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
	for p.startNextRun(ctx, err) {
		err = errkind.Catch(func() error { return p.work(ctx) })
		if ctx.Err() == nil {
			p.mu.Lock()
			p.err = err
			p.mu.Unlock()
			p.report(err)
		}
	}
}

// startNextRun reports whether another run was requested. If not, and the last one failed, it schedules a retry.
func (p *Pass) startNextRun(ctx context.Context, last error) bool {
	p.mu.Lock()
	defer p.mu.Unlock()
	if p.retry != nil {
		p.retry.Stop()
	}
	p.running, p.again = p.again && ctx.Err() == nil, false
	if p.running {
		return true
	}
	if last == nil {
		p.delays.Reset()
	} else if ctx.Err() == nil {
		p.retry = time.AfterFunc(p.delays.NextBackOff(), p.Kick)
	}
	return false
}
