package kafkaapi

import (
	"encoding/binary"
	"errors"
	"io"
	"os"
	"reflect"
	"syscall"
	"time"

	"github.com/twmb/franz-go/pkg/kbin"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/metrics"
)

const (
	// prefixBytes covers a frame's size, and the request's key, version and correlation id.
	prefixBytes = 12
	// maxRequestBytes has room for a fetch of the most partitions. Only Produce may be larger.
	maxRequestBytes = 1<<20 + 64<<10
	// maxEntries bounds the topics, partitions and other list entries of one request, all together.
	maxEntries = 20_000
	// decodeFactor bounds the memory that one byte of a request decodes to. kmsg checks
	// each count against the bytes that are left, and the worst case is a map for one tag.
	decodeFactor = 128
	// decodingBytes is shared by the requests that are being decoded. One that may need more is decoded alone.
	decodingBytes = 16 << 20
	// entryBytes is what an entry is charged while its request is being answered.
	entryBytes = 256
)

// request is a decoded frame.
type request struct {
	api           api
	correlationID int32
	clientID      string
	// body is nil for an ApiVersions request that is too new to decode.
	body kmsg.Request
	// release gives back the request's memory. Calling it again does no harm.
	release func()
	// dropFrame gives back the bytes that a Produce request's batches lie in. It is called once.
	dropFrame func()
}

// readRequest judges a frame by its first bytes, and only then takes memory for it.
func (c *connection) readRequest() (*request, error) {
	var prefix [prefixBytes]byte
	if err := c.readFull(prefix[:4]); err != nil {
		return nil, err
	}
	size := int64(binary.BigEndian.Uint32(prefix[:])) - (prefixBytes - 4)
	if size < 2 || size > maxProduceBytes {
		return nil, badSize(prefix[:4])
	}
	if err := c.readFull(prefix[4:]); err != nil {
		return nil, err
	}
	fields := kbin.Reader{Src: prefix[4:]}
	key, version := kmsg.Key(fields.Int16()), fields.Int16()
	r := &request{api: apis[key], correlationID: fields.Int32(), release: func() {}, dropFrame: func() {}}
	if key != kmsg.Produce && size > maxRequestBytes {
		return nil, faultf(metrics.BadRequest, "request %d (%s) has %d bytes, and the limit is %d",
			key, key.Name(), size, maxRequestBytes)
	}
	if key == kmsg.ApiVersions && version > r.api.newest {
		return r, c.read(func() error { _, err := c.input.Discard(int(size)); return err })
	}
	if r.api.handle == nil || version < r.api.oldest || version > r.api.newest {
		return nil, faultf(metrics.BadRequest, "request %d (%s) of version %d is not supported",
			key, key.Name(), version)
	}
	r.reset(version)
	if key == kmsg.Produce {
		return r, c.readProduce(r, size)
	}
	return r, c.readBody(r, size)
}

func badSize(start []byte) error {
	if start[0] == 0x16 && start[1] == 3 {
		return faultf(metrics.BadRequest, "the client uses TLS, and the listener does not: see tls.cert.file")
	}
	return faultf(metrics.BadRequest,
		"a frame starts with %q, which is not the size of a Kafka request of at most %d bytes", start, maxProduceBytes)
}

// readBody charges a request to the lane for reads, where a wait for data or for the store holds up no append.
func (c *connection) readBody(r *request, size int64) error {
	lane := c.Budget.Reads
	if size > limit.SmallRequestBytes {
		release, err := c.reserve(lane.Received, size)
		if err != nil {
			return err
		}
		defer release()
	}
	frame := make([]byte, size)
	if err := c.readFull(frame); err != nil {
		return err
	}
	entries, err := c.decode(r, frame)
	cost := size + entries*entryBytes
	if err != nil || r.api.parks || cost <= limit.FreeRequestBytes {
		return err
	}
	var ok bool
	r.release, ok = lane.Decoded.TryReserve(cost)
	if ok {
		return nil
	}
	// A request that waits keeps only its bytes, and is decoded again.
	r.reset(r.body.GetVersion())
	r.release, err = c.reserve(lane.Decoded, cost)
	if err != nil {
		return err
	}
	if _, err = c.decode(r, frame); err != nil {
		r.release()
	}
	return err
}

func (r *request) reset(version int16) {
	r.body = r.api.key.Request()
	r.body.SetVersion(version)
}

// decode bounds what all requests take before their entries have been counted.
func (c *connection) decode(r *request, frame []byte) (entries int64, _ error) {
	if worst := min(int64(len(frame))*decodeFactor, decodingBytes); worst > limit.FreeRequestBytes {
		if err := c.decoding.Acquire(c.stopping, worst); err != nil {
			return 0, err
		}
		defer c.decoding.Release(worst)
	}
	return r.decode(frame)
}

func (c *connection) reserve(pool *limit.Pool, bytes int64) (release func(), err error) {
	release, err = pool.Reserve(c.stopping, bytes)
	if errkind.Exhausted.Has(err) {
		return nil, &fault{err, metrics.NoMemory}
	}
	return release, err
}

// decode takes the frame from the client id on.
func (r *request) decode(frame []byte) (entries int64, _ error) {
	body, err := r.skipHeader(frame)
	if err != nil || r.body.ReadFrom(body) != nil {
		return 0, r.undecodable()
	}
	if entries = countEntries(reflect.ValueOf(r.body).Elem()); entries > maxEntries {
		return 0, r.tooManyEntries(entries)
	}
	return entries, nil
}

func (r *request) skipHeader(frame []byte) (body []byte, _ error) {
	fields := kbin.Reader{Src: frame}
	if id := fields.NullableString(); id != nil {
		r.clientID = *id
	}
	if r.body.IsFlexible() {
		kmsg.SkipTags(&fields)
	}
	if !fields.Ok() {
		return nil, r.undecodable()
	}
	return fields.Src, nil
}

func (r *request) undecodable() error {
	return faultf(metrics.BadRequest,
		"a %s request of version %d cannot be decoded", r.api.key.Name(), r.body.GetVersion())
}

func (r *request) tooManyEntries(entries int64) error {
	return faultf(metrics.BadRequest, "a %s request has %d topics, partitions or other entries, and the limit is %d",
		r.api.key.Name(), entries, maxEntries)
}

// countEntries returns the number of list elements and unknown tags in a decoded value.
func countEntries(v reflect.Value) (n int64) {
	switch v.Kind() {
	case reflect.Map:
		return int64(v.Len())
	case reflect.Struct:
		for i := range v.NumField() {
			n += countEntries(v.Field(i))
		}
	case reflect.Slice:
		if v.Type().Elem().Kind() == reflect.Uint8 {
			return 0
		}
		for i := range v.Len() {
			n += 1 + countEntries(v.Index(i))
		}
	}
	return n
}

func (c *connection) readFull(p []byte) error {
	fill := func() error { _, err := io.ReadFull(c.input, p); return err }
	// What has arrived already needs no deadline.
	if c.input.Buffered() >= len(p) {
		return fill()
	}
	return c.read(fill)
}

// read gives the client the stall timeout to send more of a request that it has begun.
func (c *connection) read(step func() error) error {
	timeout := c.Settings.Config().ClientStallTimeout
	_ = c.stream.SetReadDeadline(time.Now().Add(timeout))
	err := step()
	_ = c.stream.SetReadDeadline(time.Time{})
	switch _, isFault := errors.AsType[*fault](err); {
	case isFault:
	case errors.Is(err, os.ErrDeadlineExceeded):
		return faultf(metrics.Stalled, "the rest of a request did not come within %v", timeout)
	case err != nil && c.stopping.Err() == nil:
		return faultf(metrics.BadRequest, "a request was cut short: %w", err)
	}
	return err
}

// unlessLeft returns the fault, unless its cause is only that the client closed, as a port check does.
func unlessLeft(cause, fault error) error {
	if errors.Is(cause, io.EOF) || errors.Is(cause, syscall.ECONNRESET) {
		return cause
	}
	return fault
}
