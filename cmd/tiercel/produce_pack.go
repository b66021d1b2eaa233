package main

import (
	"context"
	"fmt"
	"time"

	"github.com/tiercel/tiercel/localog/batch"
)

// maxRecordOverhead is the most bytes that a record with no key or headers takes beyond its value.
const maxRecordOverhead = 19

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

// checkSize refuses a value that does not fit in a batch by itself.
func (p *packer) checkSize(value []byte) error {
	limit, key := p.limits.tightest()
	size := int64(len(value))
	if size+batch.HeaderSize+maxRecordOverhead <= limit || size <= limit && int64(len(batch.Encode(nil, []batch.Record{{Value: value}}))) <= limit {
		return nil
	}
	return fmt.Errorf("the record does not fit in a batch of %s=%d; raise that with tiercel configs", key, limit)
}

// add copies the value into the current batch. If that is full, add first flushes it with sync.
func (p *packer) add(value []byte, sync bool) error {
	if err := p.checkSize(value); err != nil {
		return err
	}
	if int64(batch.HeaderSize+len(p.values)+len(value)+(len(p.records)+1)*maxRecordOverhead) > p.target {
		if err := p.flush(sync); err != nil {
			return err
		}
	}
	if p.values == nil {
		p.values = make([]byte, 0, p.target) // an empty value must not be null
	}
	p.values = append(p.values, value...)
	p.records = append(p.records, batch.Record{Value: p.values[len(p.values)-len(value):]})
	return nil
}

func (p *packer) flush(sync bool) error {
	if len(p.records) == 0 {
		return nil
	}
	now := time.Now().UnixMilli()
	for i := range p.records {
		p.records[i].Timestamp = now
	}
	next := packed{batches: batch.Encode(nil, p.records), valueBytes: int64(len(p.values)), sync: sync}
	p.values, p.records = p.values[:0], p.records[:0]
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
