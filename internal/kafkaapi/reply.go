package kafkaapi

import (
	"encoding/binary"
	"math"
	"net"
	"sync"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/metrics"
)

const (
	// writeBytes is about what one write sends. Each gives memory back, and counts as progress.
	writeBytes = 512 << 10
	// stallCheck is how often a write that is blocked checks whether others need its memory.
	stallCheck = time.Second
)

// piece is part of a reply.
type piece struct {
	data []byte
	// frame, if set, holds the data.
	frame *limit.Frame
}

func (p piece) free() {
	if p.frame != nil {
		p.frame.Free()
	}
}

func (c *connection) send(correlationID int32, reply kmsg.Response) error {
	header := kbin.AppendInt32(make([]byte, 4, 256), correlationID)
	// A client reads the header of ApiVersions before it knows which versions are spoken.
	if reply.IsFlexible() && kmsg.Key(reply.Key()) != kmsg.ApiVersions {
		header = append(header, 0)
	}
	if fetched, ok := reply.(*fetchReply); ok {
		return c.write(fetched.encode(header), fetched.memory)
	}
	return c.write([]piece{{data: reply.AppendTo(header)}}, c.Budget.NewReply())
}

// write fills in the frame's size, and frees each piece once it has been sent.
func (c *connection) write(pieces []piece, memory *limit.Reply) (err error) {
	defer memory.Keep(0)
	var size, held int64
	for _, p := range pieces {
		size, held = size+int64(len(p.data)), held+int64(cap(p.data))
	}
	binary.BigEndian.PutUint32(pieces[0].data, uint32(size-4))
	if size-4 > math.MaxInt32 {
		err = faultf(metrics.InternalError, "a reply of %d bytes is more than Kafka's protocol can carry", size)
	}
	for len(pieces) > 0 {
		memory.Keep(held)
		var buffers net.Buffers
		for bytes := 0; len(buffers) < len(pieces) && bytes < writeBytes; {
			data := pieces[len(buffers)].data
			buffers, bytes = append(buffers, data), bytes+len(data)
		}
		sent := pieces[:len(buffers)]
		if err == nil {
			err = c.writeUnlessStalled(buffers)
		}
		for _, p := range sent {
			held -= int64(cap(p.data))
			p.free()
		}
		clear(sent)
		pieces = pieces[len(sent):]
	}
	return err
}

// writeUnlessStalled closes the connection of a client that has stopped reading, but not while
// that harms nobody: a consumer may leave a reply unread while it works through the last one.
func (c *connection) writeUnlessStalled(buffers net.Buffers) error {
	started, refusals := time.Now(), c.refusals.Load()
	var watch struct {
		sync.Mutex
		timer   *time.Timer
		done    bool
		stalled error
	}
	watch.Lock()
	watch.timer = time.AfterFunc(stallCheck, func() {
		watch.Lock()
		defer watch.Unlock()
		waited := time.Since(started)
		short := c.Budget.RepliesShrunk() && waited >= c.Settings.Config().ClientStallTimeout
		blocksProducers := c.pipeline.holdsMemory() && c.produceEntries().Contended()
		switch {
		case watch.done:
		case short || blocksProducers || waited >= idleTimeout || c.refusals.Load() > refusals:
			watch.stalled = faultf(metrics.Stalled, "the client has not read its reply for %v",
				waited.Round(time.Second))
			_ = c.socket.Close()
		default:
			watch.timer.Reset(stallCheck)
		}
	})
	watch.Unlock()
	_, err := buffers.WriteTo(c.stream)
	watch.Lock()
	defer watch.Unlock()
	watch.done = true
	watch.timer.Stop()
	if watch.stalled != nil {
		return watch.stalled
	}
	return err
}
