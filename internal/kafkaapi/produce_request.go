package kafkaapi

import (
	"errors"
	"io"
	"os"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"

	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/metrics"
)

const (
	// maxProduceBytes is Kafka's default for socket.request.max.bytes.
	maxProduceBytes = 100 << 20
	// contendedStall is how long a producer may send nothing while others wait for the memory of its request.
	contendedStall = 3 * time.Second
)

// readProduce charges a request to the lanes that gRPC's appends use. Its bytes are
// held until they are written, and its entries until it is answered.
func (c *connection) readProduce(r *request, size int64) (err error) {
	lane, received := c.Budget.Requests(size).Received, func() {}
	if size > limit.SmallRequestBytes {
		if received, err = c.reserve(lane, size); err != nil {
			return err
		}
	}
	frame, free, err := limit.NewBuffer(size)
	if err != nil {
		received()
		return &fault{err, metrics.NoMemory}
	}
	r.dropFrame = func() { free(); received() }
	defer func() {
		if err != nil {
			r.dropFrame()
		}
	}()
	if err := c.readHolding(frame, lane); err != nil {
		return err
	}
	body, err := r.skipHeader(frame)
	if err != nil {
		return err
	}
	entries, ok := countProduceEntries(body, r.body.GetVersion())
	if !ok {
		return r.undecodable()
	} else if entries > maxEntries {
		return r.tooManyEntries(entries)
	}
	// Topics' names and the reply are all that outlives the frame.
	if r.release, err = c.reserve(c.produceEntries(), (entries+1)*entryBytes); err != nil {
		return err
	}
	if r.body.ReadFrom(body) != nil {
		r.release()
		return r.undecodable()
	}
	return nil
}

func (c *connection) produceEntries() *limit.Pool { return c.Budget.Requests(0).Decoded }

// readHolding is readFull for a frame whose memory others may be waiting for.
func (c *connection) readHolding(frame []byte, memory *limit.Pool) error {
	deadline := time.Now().Add(c.Settings.Config().ClientStallTimeout)
	return c.read(func() error {
		for {
			_ = c.stream.SetReadDeadline(time.Now().Add(min(contendedStall, time.Until(deadline))))
			n, err := io.ReadFull(c.input, frame)
			if !errors.Is(err, os.ErrDeadlineExceeded) || time.Now().After(deadline) {
				return err
			} else if n == 0 && memory.Contended() {
				return faultf(metrics.Stalled, "a request stopped halfway, and others need its memory")
			}
			frame = frame[n:]
		}
	})
}

// countProduceEntries counts the topics, partitions and tags of a body without decoding it. kmsg would
// allocate for any count that the bytes allow, which in a frame of this size can be gigabytes.
func countProduceEntries(body []byte, version int16) (entries int64, ok bool) {
	b, flexible := kbin.Reader{Src: body}, version >= 9
	length := func(fixed func() int) int {
		if flexible {
			return int(b.Uvarint()) - 1
		}
		return fixed()
	}
	short, long := func() int { return int(b.Int16()) }, func() int { return int(b.Int32()) }
	each := func(count int, entry func()) {
		entries += int64(max(count, 0))
		for ; count > 0 && entries <= maxEntries && b.Ok(); count-- {
			entry()
		}
	}
	tags := func() {
		if flexible {
			each(int(b.Uvarint()), func() { b.Uvarint(); b.Span(int(b.Uvarint())) })
		}
	}
	// A long name is copied when it is decoded, so it counts as several entries.
	text := func() { entries += int64(len(b.Span(max(length(short), 0))) / entryBytes) }
	if version >= 3 {
		text() // the transactional id
	}
	b.Span(6) // acks and the timeout
	each(length(long), func() {
		text()
		each(length(long), func() {
			b.Int32()
			b.Span(max(length(long), 0))
			tags()
		})
		tags()
	})
	tags()
	return entries, b.Ok()
}
