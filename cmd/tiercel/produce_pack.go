package main

import (
	"context"
	"fmt"

	"github.com/tiercel/tiercel/internal/pack"
	"github.com/tiercel/tiercel/localog/batch"
)

// packed is whole batches on their way to the sidecar.
type packed struct {
	batches    []byte
	valueBytes int64
	sync       bool
}

// packer puts values into batches on one goroutine, and hands them to another.
type packer struct {
	ctx    context.Context
	limits batchLimits
	target int64
	ready  chan packed

	// Owned by the goroutine in fill, until it closes ready.
	values  []byte
	records []batch.Record
	bytes   int64 // the most that the records take
	err     error

	// Owned by the caller of take.
	joined []byte
	held   *packed // received, but did not fit in the last request
}

func newPacker(ctx context.Context, limits batchLimits, target int64) *packer {
	limit, _ := limits.tightest()
	return &packer{ctx: ctx, limits: limits, target: min(target, limit), ready: make(chan packed, 32)}
}

// fill runs a source that calls add and flush. What it added before failing is
// still delivered.
func (p *packer) fill(source func() error) {
	defer close(p.ready)
	p.err = source()
	if err := p.flush(true); p.err == nil {
		p.err = err
	}
}

// checkSize refuses a record that does not fit in a batch by itself.
func (p *packer) checkSize(r batch.Record) error {
	limit, key := p.limits.tightest()
	if batch.HeaderSize+pack.EncodedSize(&r) <= limit || int64(len(r.Value)) <= limit && int64(len(batch.Encode(nil, []batch.Record{r}))) <= limit {
		return nil
	}
	return fmt.Errorf("the record does not fit in a batch of %s=%d; raise that with tiercel configs", key, limit)
}

// add puts a record into the current batch, and copies its value. If the batch is full, add first flushes it with sync.
func (p *packer) add(r batch.Record, sync bool) error {
	if err := p.checkSize(r); err != nil {
		return err
	}
	if batch.HeaderSize+p.bytes+pack.EncodedSize(&r) > p.target {
		if err := p.flush(sync); err != nil {
			return err
		}
	}
	if p.values == nil {
		p.values = make([]byte, 0, p.target) // an empty value must not be null
	}
	if r.Value != nil {
		p.values = append(p.values, r.Value...)
		r.Value = p.values[len(p.values)-len(r.Value):]
	}
	p.records, p.bytes = append(p.records, r), p.bytes+pack.EncodedSize(&r)
	return nil
}

func (p *packer) flush(sync bool) error {
	if len(p.records) == 0 {
		return nil
	}
	next := packed{batches: batch.Encode(nil, p.records), valueBytes: int64(len(p.values)), sync: sync}
	p.values, p.records, p.bytes = p.values[:0], p.records[:0], 0
	select {
	case p.ready <- next:
		return nil
	case <-p.ctx.Done():
		return p.ctx.Err()
	}
}

// take waits for a batch, and adds those that are ready, up to limit bytes. The
// result is valid until the next call, and empty at the end.
func (p *packer) take(limit int64) (packed, error) {
	all := packed{batches: p.joined[:0]}
	for len(all.batches) == 0 || len(p.ready) > 0 {
		if p.held == nil {
			select {
			case next, ok := <-p.ready:
				if !ok {
					return packed{}, p.err
				}
				p.held = &next
			case <-p.ctx.Done():
				return packed{}, p.ctx.Err()
			}
		}
		if len(all.batches) > 0 && int64(len(all.batches)+len(p.held.batches)) > limit {
			break
		}
		all = packed{append(all.batches, p.held.batches...), all.valueBytes + p.held.valueBytes, all.sync || p.held.sync}
		p.held = nil
	}
	p.joined = all.batches
	return all, nil
}
