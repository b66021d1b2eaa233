package hosted

import "context"

const (
	parallelChecks = 32
	// parallelPasses is low, since a pass that deletes segments makes up to
	// storeclient.ParallelRequests at once.
	parallelPasses = 8
)

// slots bound the work on all logs together, and with it the requests, open
// files and memory in use. Each kind of work has its own, so that slow copies
// hold up neither ownership checks nor retention. A slot is taken before a log's
// lock, never under it.
type slots struct {
	checks, passes, copies pool
	// firstChecks are those for which an append is waiting.
	firstChecks pool
}

func newSlots(copyThreads int) slots {
	return slots{
		checks: make(pool, parallelChecks), passes: make(pool, parallelPasses), copies: make(pool, copyThreads),
		firstChecks: make(pool, parallelChecks),
	}
}

// runLong runs work that reads a whole segment. The caller is a pass, and gives
// up its own slot meanwhile.
func (s slots) runLong(ctx context.Context, work func(context.Context) error) error {
	<-s.passes
	defer func() { s.passes <- struct{}{} }()
	return s.copies.run(ctx, work)
}

// pool runs as many functions at once as its capacity, in order of arrival.
type pool chan struct{}

func (p pool) run(ctx context.Context, work func(context.Context) error) error {
	if err := ctx.Err(); err != nil {
		return err
	}
	select {
	case p <- struct{}{}:
	case <-ctx.Done():
		return ctx.Err()
	}
	defer func() { <-p }()
	return work(ctx)
}
