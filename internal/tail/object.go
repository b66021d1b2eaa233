package tail

import (
	"bytes"
	"context"
	"crypto/cipher"
	"encoding/binary"
	"encoding/json"
	"errors"
	"fmt"
	"hash/crc32"
	"io"
	"math"
	"slices"
	"sync"

	"github.com/klauspost/compress/zstd"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/store"
)

// Version is that of entries and pieces. Both are blocks, then an index in JSON, and then a trailer:
// the index's length (4), its CRC32C (4), the version (4) and "TCTL". Integers are big-endian.
const Version = 1

const (
	magic        = "TCTL"
	trailerBytes = 16
	// endBytes is read from an object's end in the hope that it holds the whole index.
	endBytes      = 16 << 10
	maxIndexBytes = 256 << 20
)

var castagnoli = crc32.MakeTable(crc32.Castagnoli)

// filler is an entry with no index, so a listing shows what it is by its size.
var filler = appendTrailer(nil, nil)

// Log is a hosted log during one owner's leader epoch.
type Log struct {
	Topic     string `json:"topic"`
	TopicID   ids.ID `json:"topic_id"`
	Partition int32  `json:"partition"`
	Epoch     int32  `json:"epoch"`
}

// Name returns the log's partition, with its topic id.
func (l Log) Name() ids.Partition {
	return ids.Partition{Topic: l.Topic, TopicID: l.TopicID, Number: l.Partition}
}

// Run is a range of a log's offsets that an entry speaks of. The records are in the entry's Block, or in
// the pieces that the process Pieces wrote. With neither, the run announces the copy of a sealed segment.
type Run struct {
	Base int64 `json:"base"`
	Next int64 `json:"next"`
	// LastCRC is that of the batch that ends at Next, or 0. It tells this log from one with other records.
	LastCRC uint32 `json:"last_crc,omitempty"`
	// Segment is the base offset of the owner's segment that holds a Block's batches.
	Segment int64  `json:"segment,omitempty"`
	Block   block  `json:"block,omitzero"`
	Pieces  ids.ID `json:"pieces,omitzero"`
}

func (r Run) inline() bool   { return r.Block.Size > 0 }
func (r Run) inPieces() bool { return !r.Pieces.IsZero() }

// block locates stored bytes in their object.
type block struct {
	Position int64  `json:"position"`
	Size     int32  `json:"size"`
	CRC32C   uint32 `json:"crc32c"`
	// Unpacked is the size of a compressed block's content, and otherwise 0.
	Unpacked int32 `json:"unpacked,omitempty"`
}

type logRun struct {
	Log
	Run
}

// index says what an object holds. A fence has only Fenced.
type index struct {
	// Writer is the process that wrote the object.
	Writer     ids.ID           `json:"writer,omitzero"`
	WrittenMs  int64            `json:"written_ms,omitempty"`
	Encryption *keyring.Wrapped `json:"encryption,omitempty"`
	Runs       []logRun         `json:"runs,omitempty"`
	// Groups has all offsets of all consumer groups.
	Groups block `json:"groups,omitzero"`
	// Honours has the numbers of the latest fences that the writer has read.
	Honours []int64 `json:"honours,omitempty"`
	Fenced  []Log   `json:"fenced,omitempty"`
}

func appendTrailer(object, encodedIndex []byte) []byte {
	object = binary.BigEndian.AppendUint32(append(object, encodedIndex...), uint32(len(encodedIndex)))
	object = binary.BigEndian.AppendUint32(object, crc32.Checksum(encodedIndex, castagnoli))
	return append(binary.BigEndian.AppendUint32(object, Version), magic...)
}

// The options are constant, so neither constructor can fail.
var (
	compressor = sync.OnceValue(func() *zstd.Encoder {
		e, _ := zstd.NewWriter(nil, zstd.WithWindowSize(1<<20), zstd.WithEncoderConcurrency(2))
		return e
	})
	decompressor = sync.OnceValue(func() *zstd.Decoder {
		d, _ := zstd.NewReader(nil, zstd.WithDecodeAllCapLimit(true))
		return d
	})
	// bodies keeps a steady stream of pieces from loading the garbage collector.
	bodies = sync.Pool{New: func() any { return new([]byte) }}
)

// Draft is an entry or a piece that is being put together.
type Draft struct {
	journal *Journal
	key     string
	body    []byte
	index   index
	cipher  cipher.AEAD
	// wanted is true if the entry is to be written even with nothing in it.
	wanted bool
}

func (j *Journal) newDraft(key string) *Draft {
	return &Draft{
		journal: j, key: key, body: (*bodies.Get().(*[]byte))[:0],
		index: index{Writer: j.writer, WrittenMs: j.Now().UnixMilli()},
	}
}

func (d *Draft) free() { bodies.Put(new(d.body)) }

// Size is about how many bytes the blocks take.
func (d *Draft) Size() int64 { return int64(len(d.body)) }

func (d *Draft) empty() bool { return len(d.index.Runs) == 0 && d.index.Groups.Size == 0 && !d.wanted }

// Batches are whole batches of one segment.
type Batches struct {
	// Segment is that segment's base offset. The batches are all that the log has from Base to Next.
	Segment, Base, Next int64
	Size                int64
	io.Reader
}

// AddBatches reads batches into the draft. If it fails, the draft is as it was.
func (d *Draft) AddBatches(log Log, b Batches) (Run, error) {
	run, start := Run{Segment: b.Segment, Base: b.Base, Next: b.Next}, len(d.body)
	d.body = slices.Grow(d.body, int(b.Size)+endBytes)
	content := d.body[start : start+int(b.Size)]
	// A reader that checks its batches may report damage along with the last bytes.
	for filled := 0; filled < len(content); {
		n, err := b.Read(content[filled:])
		if filled += n; err != nil && (filled < len(content) || !errors.Is(err, io.EOF)) {
			return run, err
		}
	}
	err := eachBatch(content, func(h batch.Header, _ []byte) error {
		run.LastCRC = h.CRC
		return nil
	})
	if err == nil {
		run.Block, err = d.addBlock(content)
	}
	if err == nil {
		d.AddRun(log, run)
	}
	return run, err
}

// AddRun names pieces, or announces a copy.
func (d *Draft) AddRun(log Log, run Run) { d.index.Runs = append(d.index.Runs, logRun{log, run}) }

// SetGroups stores the offsets of all consumer groups, in place of those in any earlier entry.
func (d *Draft) SetGroups(offsets []byte) (err error) {
	d.index.Groups, err = d.addBlock(offsets)
	return err
}

// addBlock takes content that may already lie just past the body's end.
func (d *Draft) addBlock(content []byte) (b block, err error) {
	j := d.journal
	if len(content) > math.MaxInt32-endBytes {
		return b, errkind.Exhausted.Errorf("%d bytes are too many for one block of %s", len(content), d.key)
	}
	b.Position = int64(len(d.body))
	if j.Compress {
		packed := compressor().EncodeAll(content, make([]byte, 0, len(content)/2))
		if len(packed) < len(content)-len(content)/64 {
			content, b.Unpacked = packed, int32(len(content))
		}
	}
	if j.Encrypt && d.cipher == nil {
		wrapped, err := j.Keyring.NewKey(d.key)
		if err != nil {
			return block{}, err
		}
		if d.cipher, err = j.cipherOf(d.key, wrapped); err != nil {
			return block{}, err
		}
		d.index.Encryption = wrapped
	}
	if d.cipher != nil {
		content = d.cipher.Seal(nil, nil, content, associatedData(d.key, b))
	}
	d.body = append(d.body, content...)
	b.Size, b.CRC32C = int32(len(content)), crc32.Checksum(content, castagnoli)
	return b, nil
}

// finish appends the index and the trailer.
func (d *Draft) finish() error {
	encoded, err := json.Marshal(d.index)
	d.body = appendTrailer(d.body, encoded)
	return err
}

func (j *Journal) cipherOf(key string, wrapped *keyring.Wrapped) (cipher.AEAD, error) {
	secret, err := j.Keyring.Unwrap(wrapped, key)
	if err != nil {
		return nil, err
	}
	return keyring.NewCipher(secret)
}

// associatedData binds an encrypted block to its object and position, so that it decrypts nowhere else.
func associatedData(key string, b block) []byte {
	return fmt.Appendf(nil, "%s %d %d", key, b.Position, b.Unpacked)
}

func damaged(key string, reason any) error {
	return errkind.DataLoss.Errorf("%s is damaged: %v", key, reason)
}

// decode verifies a block's stored bytes, and returns its content.
func (j *Journal) decode(key string, wrapped *keyring.Wrapped, b block, stored []byte) ([]byte, error) {
	if crc32.Checksum(stored, castagnoli) != b.CRC32C {
		return nil, damaged(key, "a block's checksum does not match")
	}
	if wrapped != nil {
		aead, err := j.cipherOf(key, wrapped)
		if err != nil {
			return nil, err
		}
		if stored, err = aead.Open(nil, nil, stored, associatedData(key, b)); err != nil {
			return nil, damaged(key, "a block was not encrypted for this place")
		}
	}
	if b.Unpacked == 0 {
		return stored, nil
	}
	content, err := decompressor().DecodeAll(stored, make([]byte, 0, b.Unpacked))
	if err != nil {
		return nil, damaged(key, err)
	}
	return content, nil
}

// readIndex takes an object's last bytes from end, which is told how many are wanted.
func readIndex(object store.Object, end func(length int64) ([]byte, error)) (x index, _ error) {
	if object.Size < trailerBytes {
		return x, damaged(object.Key, "it has no trailer")
	}
	last, err := end(min(object.Size, endBytes))
	if err != nil {
		return x, err
	}
	trailer := last[len(last)-trailerBytes:]
	length, version := int64(binary.BigEndian.Uint32(trailer)), binary.BigEndian.Uint32(trailer[8:])
	switch {
	case string(trailer[12:]) != magic || version == 0 || length > min(object.Size-trailerBytes, maxIndexBytes):
		return x, damaged(object.Key, "it has no trailer")
	case version > Version:
		return x, errkind.Precondition.Errorf("%s has version %d, and this release reads up to version %d: "+
			"upgrade Tiercel", object.Key, version, Version)
	case length+trailerBytes > int64(len(last)):
		if last, err = end(length + trailerBytes); err != nil {
			return x, err
		}
	}
	encoded := last[len(last)-trailerBytes-int(length) : len(last)-trailerBytes]
	if crc32.Checksum(encoded, castagnoli) != binary.BigEndian.Uint32(trailer[4:]) {
		return x, damaged(object.Key, "its index's checksum does not match")
	}
	if err := json.Unmarshal(encoded, &x); err != nil {
		return index{}, damaged(object.Key, err)
	}
	fits := func(b block) bool {
		return b.Position >= 0 && b.Size >= 0 && b.Unpacked >= 0 && b.Position <= object.Size-int64(b.Size)
	}
	impossible := func(r logRun) bool { return !fits(r.Block) || ids.CheckTopic(r.Topic) != nil || r.Base > r.Next }
	if !fits(x.Groups) || slices.ContainsFunc(x.Runs, impossible) {
		return index{}, damaged(object.Key, "its index is impossible")
	}
	return x, nil
}

// eachBatch visits whole batches, without checking their CRCs.
func eachBatch(batches []byte, visit func(batch.Header, []byte) error) error {
	for len(batches) > 0 {
		h, err := batch.ParseHeader(batches)
		if err == nil && h.Size > int64(len(batches)) {
			err = batch.ErrCorrupt
		}
		if err == nil {
			err = visit(h, batches[:h.Size])
		}
		if err != nil {
			return err
		}
		batches = batches[h.Size:]
	}
	return nil
}

func (j *Journal) put(ctx context.Context, key string, body []byte, ifAbsent bool) error {
	return j.Bucket.Put(ctx, store.PutRequest{
		Key: key, Body: io.NewSectionReader(bytes.NewReader(body), 0, int64(len(body))),
		CRC32C: crc32.Checksum(body, castagnoli), IfAbsent: ifAbsent,
	})
}

// get reads a range that a listing or an index has shown. If the object is shorter, it has been replaced.
func (j *Journal) get(ctx context.Context, key string, position, length int64) ([]byte, error) {
	body, err := j.Bucket.Get(ctx, store.GetRequest{Key: key, Offset: position, Length: length})
	if errors.Is(err, store.ErrRange) {
		return nil, fmt.Errorf("%s has changed: %w", key, store.ErrNotFound)
	} else if err != nil {
		return nil, err
	}
	defer body.Close()
	content := make([]byte, length)
	_, err = io.ReadFull(body, content)
	return content, err
}
