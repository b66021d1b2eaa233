package kafkaapi

import (
	"context"
	"slices"
	"sync"
	"sync/atomic"

	"github.com/tiercel/tiercel/internal/errkind"
)

const (
	// maxPipelined is how many written requests of one connection may queue for their replies.
	maxPipelined = 64
	// parallelWaits is how many batches are waited for at once, beside one for each connection.
	parallelWaits = 1024
)

// pipeline answers a connection's Produce requests in order, while the connection goes on
// to write the next ones. The requests that arrive during one sync share the next.
type pipeline struct {
	queue chan pipelined
	// unanswered counts the requests that are queued or being answered.
	unanswered sync.WaitGroup
	// queued is the same count, in a form that can be read.
	queued atomic.Int32
	// reserved counts those of them that hold memory.
	reserved atomic.Int32
}

func (p *pipeline) holdsMemory() bool { return p.reserved.Load() > 0 }

type pipelined struct {
	*production
	request *request
}

// acknowledge answers a request at once if it has nothing to wait for, since handing it to
// another goroutine costs as much as writing its batch. Otherwise it leaves it to the pipeline.
func (c *connection) acknowledge(p pipelined) error {
	waits := slices.ContainsFunc(p.written, func(w writtenBatch) bool { return !w.Prompt })
	if waits || c.pipeline.queued.Load() > 0 {
		c.enqueue(p)
		return nil
	}
	defer p.request.release()
	for i := range p.written {
		p.written[i].wait(c.running)
	}
	return c.sendProduced(p)
}

func (c *connection) enqueue(next pipelined) {
	p, r := &c.pipeline, next.request
	if p.queue == nil {
		p.queue = make(chan pipelined, maxPipelined)
		c.workers.Go(c.answerPipelined)
	}
	p.unanswered.Add(1)
	p.reserved.Add(1)
	release := r.release
	r.release = sync.OnceFunc(func() { release(); p.reserved.Add(-1) })
	p.queued.Add(1)
	p.queue <- next
}

// close returns once every request has been answered.
func (p *pipeline) close() {
	if p.queue != nil {
		close(p.queue)
		p.unanswered.Wait()
	}
}

func (c *connection) answerPipelined() {
	for first := range c.pipeline.queue {
		round := []pipelined{first}
		for range len(c.pipeline.queue) {
			round = append(round, <-c.pipeline.queue)
		}
		// Batches are waited for even if the client has gone, since readers see them only then.
		c.waitForAll(round)
		for _, p := range round {
			if !c.closed.Load() {
				c.closeFor(errkind.Catch(func() error { return c.sendProduced(p) }))
			}
			p.request.release()
			c.pipeline.queued.Add(-1)
			c.pipeline.unanswered.Done()
		}
	}
}

func (c *connection) waitForAll(round []pipelined) {
	var others sync.WaitGroup
	defer others.Wait()
	last := round[len(round)-1].production
	for _, p := range round {
		for i := range p.written {
			wait := func() {
				ctx, cancel := context.WithDeadline(c.running, p.deadline)
				defer cancel()
				p.written[i].wait(ctx)
			}
			isLast := p.production == last && i == len(p.written)-1
			if p.acks == allAcks && !isLast && c.waits.TryAcquire(1) {
				others.Go(func() {
					defer c.waits.Release(1)
					wait()
				})
			} else {
				wait()
			}
		}
	}
}

// closeFor closes the connection if there is an error.
func (c *connection) closeFor(err error) {
	if err != nil {
		c.closed.Store(true)
		c.dropped(c.socket, err)
		_ = c.socket.Close()
	}
}

func (c *connection) sendProduced(p pipelined) error {
	if err := c.finish(p.production); err != nil || p.acks == 0 {
		return err
	}
	p.request.release()
	return c.send(p.request.correlationID, &p.ProduceResponse)
}
