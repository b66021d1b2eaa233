package main

import (
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"io"

	"github.com/tiercel/tiercel/localog/batch"
)

const maxRememberedMarkers = 1 << 18

type outcome int

const (
	stillOpen outcome = iota
	aborted
	committed
)

// marker ends a producer's transaction.
type marker struct {
	producer, offset int64
	outcome          outcome
}

// transactions tells how each batch's transaction ends, by reading ahead of the
// consumer for markers. It holds no records. It remembers the markers that it
// passes up to a limit, and beyond that reads the same stretch again.
type transactions struct {
	ahead      *cursor
	markers    map[int64][]marker // between the consumer and ahead, by producer
	remembered int
	limit      int
	far        map[int64]marker // each open transaction that ends beyond ahead
}

func newTransactions(log *cursor, limit int) *transactions {
	return &transactions{ahead: log.from(log.offset), markers: map[int64][]marker{}, limit: limit, far: map[int64]marker{}}
}

// of must see every batch, in order.
func (t *transactions) of(ctx context.Context, h batch.Header) (outcome, error) {
	if h.IsControl() {
		t.forget(h.ProducerID, h.LastOffset())
	}
	if h.IsControl() || !h.IsTransactional() {
		return committed, nil
	}
	if known := t.markers[h.ProducerID]; len(known) > 0 {
		return known[0].outcome, nil
	}
	if known, ok := t.far[h.ProducerID]; ok {
		return known.outcome, nil
	}
	// The cursor skips, unread, whatever lies before its offset.
	t.ahead.offset = max(t.ahead.offset, h.LastOffset()+1)
	for t.remembered < t.limit {
		m, err := nextMarker(ctx, t.ahead)
		if err != nil || m.outcome == stillOpen {
			return stillOpen, err
		}
		t.markers[m.producer] = append(t.markers[m.producer], m)
		t.remembered++
		if m.producer == h.ProducerID {
			return m.outcome, nil
		}
	}
	for scout := t.ahead.from(t.ahead.offset); ; {
		m, err := nextMarker(ctx, scout)
		if err != nil || m.outcome == stillOpen {
			return stillOpen, err
		}
		if m.producer == h.ProducerID {
			t.far[m.producer] = m
			return m.outcome, nil
		}
	}
}

// forget drops the producer's marker that the consumer has reached.
func (t *transactions) forget(producer, offset int64) {
	if t.far[producer].offset <= offset {
		delete(t.far, producer)
	}
	if known := t.markers[producer]; len(known) > 0 && known[0].offset <= offset {
		t.remembered--
		if t.markers[producer] = known[1:]; len(known) == 1 {
			delete(t.markers, producer)
		}
	}
}

// nextMarker returns the zero marker at the cursor's end.
func nextMarker(ctx context.Context, log *cursor) (marker, error) {
	for {
		h, whole, err := log.next(ctx)
		if errors.Is(err, io.EOF) {
			return marker{}, nil
		}
		if err != nil {
			return marker{}, err
		}
		if !h.IsControl() {
			continue
		}
		for record, err := range batch.Records(whole) {
			if err == nil && len(record.Key) < 4 {
				err = errors.New("a control record's key is too short")
			}
			if err != nil {
				return marker{}, fmt.Errorf("%s at offset %d: %w", log.partition, h.BaseOffset, err)
			}
			// The key is a version and a type. Other types belong to KRaft.
			switch binary.BigEndian.Uint16(record.Key[2:]) {
			case 0:
				return marker{h.ProducerID, h.LastOffset(), aborted}, nil
			case 1:
				return marker{h.ProducerID, h.LastOffset(), committed}, nil
			}
		}
	}
}
