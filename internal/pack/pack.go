// Package pack puts a producer's loose records into Kafka record batches.
//
// It goes over the records twice, first to measure and then to encode, so that
// the caller can reserve the memory in between. It holds the records of one batch at most.
package pack

import (
	"encoding/binary"
	"iter"
	"unsafe"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/localog/batch"
)

const (
	// MaxRecords is the most records in one append. An empty record takes only two
	// bytes to send, so the limit on a request's size does not bound their memory.
	MaxRecords = 2_000_000
	// MaxHeaders is the most headers in one record. The source of the records enforces it.
	MaxHeaders = 10_000

	// maxBatchElements bounds the records and headers that wait to be encoded.
	maxBatchElements = 1 << 17
	// perBatchBytes is what a log keeps for each batch during an append.
	perBatchBytes = int64(unsafe.Sizeof(batch.Header{}))
	// recordOverhead is the most that a record takes beside its key, value and headers.
	recordOverhead = 1 + binary.MaxVarintLen64 + 5*binary.MaxVarintLen32
)

// ErrTooManyRecords means that an append passes [MaxRecords].
var ErrTooManyRecords = errkind.Invalid.Errorf(
	"records has more than %d entries: send them in several appends", MaxRecords)

// Records yields the same records each time it is used, or stops at an error. It
// may reuse the slice of one record's headers for the next.
type Records = iter.Seq2[batch.Record, error]

// Plan is a list of records that has been checked and measured.
type Plan struct {
	records       Records
	maxBatchBytes int64

	batches int64
	// bytes is an upper bound on the size of all the batches.
	bytes int64
	// fullest has the most records and the most headers that any one batch gets.
	fullest filling
}

// Measure plans batches of at most maxBatchBytes. A record that is larger than
// that gets a batch of its own, which the log then refuses.
func Measure(records Records, maxBatchBytes int64) (Plan, error) {
	p := Plan{records: records, maxBatchBytes: maxBatchBytes}
	var current filling
	count := 0
	for record, err := range records {
		if err != nil {
			return Plan{}, err
		}
		if count == MaxRecords {
			return Plan{}, ErrTooManyRecords
		}
		size := EncodedSize(&record)
		if current.add(&record, size, maxBatchBytes) {
			p.batches++
			p.bytes += batch.HeaderSize
		}
		p.bytes += size
		p.fullest.records = max(p.fullest.records, current.records)
		p.fullest.headers = max(p.fullest.headers, current.headers)
		count++
	}
	return p, nil
}

// MemoryBytes is the memory needed to encode the records and append them to a log.
func (p Plan) MemoryBytes() int64 {
	return p.bytes + p.batches*perBatchBytes + p.fullest.records*int64(unsafe.Sizeof(batch.Record{})) +
		p.fullest.headers*int64(unsafe.Sizeof(batch.RecordHeader{}))
}

// AppendBytes is the memory, beside the batches themselves, needed to append batches that are already packed.
func AppendBytes(batches []byte) (n int64) {
	for {
		h, err := batch.ParseHeader(batches)
		if err != nil || h.Size > int64(len(batches)) {
			return n
		}
		n, batches = n+perBatchBytes, batches[h.Size:]
	}
}

// BatchBytes is the most that Encode appends.
func (p Plan) BatchBytes() int64 { return p.bytes }

// Encode appends the batches, one after another.
func (p Plan) Encode(batches []byte) []byte {
	records := make([]batch.Record, 0, p.fullest.records)
	headers := make([]batch.RecordHeader, 0, p.fullest.headers)
	var current filling
	for record := range p.records {
		if current.add(&record, EncodedSize(&record), p.maxBatchBytes) {
			batches, records, headers = batch.Encode(batches, records), records[:0], headers[:0]
		}
		headers = append(headers, record.Headers...)
		record.Headers = headers[len(headers)-len(record.Headers):]
		records = append(records, record)
	}
	return batch.Encode(batches, records)
}

// filling counts what the current batch holds.
type filling struct{ bytes, records, headers int64 }

// add counts a record, and reports whether it starts a new batch.
func (f *filling) add(r *batch.Record, size, maxBatchBytes int64) (startsBatch bool) {
	startsBatch = f.records == 0 || f.bytes+size > maxBatchBytes || f.records+f.headers >= maxBatchElements
	if startsBatch {
		*f = filling{bytes: batch.HeaderSize}
	}
	f.bytes, f.records, f.headers = f.bytes+size, f.records+1, f.headers+int64(len(r.Headers))
	return startsBatch
}

// EncodedSize returns an upper bound on the bytes that a record takes in a batch.
func EncodedSize(r *batch.Record) int64 {
	size := recordOverhead + len(r.Key) + len(r.Value)
	var varint [binary.MaxVarintLen64]byte
	for _, h := range r.Headers {
		size += binary.PutVarint(varint[:], int64(len(h.Key))) + len(h.Key)
		size += binary.PutVarint(varint[:], int64(len(h.Value))) + len(h.Value)
	}
	return int64(size)
}
