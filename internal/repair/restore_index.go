package repair

import (
	"context"
	"encoding/binary"
	"io"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/localog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// The size of an entry in a .txnindex, and the position within it of the abort marker's offset.
const (
	abortBytes        = 34
	abortMarkerOffset = 18
)

// writeIndexes restores the stored indexes that are valid for the restored file. It is safe to leave out the offset
// index: Kafka then rebuilds all of the segment's indexes, and the producers' state.
func (f *logFile) writeIndexes(ctx context.Context, work *workspace, stored *segment.Reader, reachesEnd bool) error {
	download := func(kind pb.IndexType, offset int64, filter func(io.Writer) io.Writer) (string, error) {
		pieces, _ := stored.IndexPieces(kind)
		name := kafkafile.Name(offset, "."+segment.IndexNames[kind])
		return name, work.write(name, func(w io.Writer) error { return stored.Copy(ctx, filter(w), pieces) })
	}
	has := func(kind pb.IndexType) bool {
		_, err := stored.IndexPieces(kind)
		return err == nil
	}
	unchanged := func(w io.Writer) io.Writer { return w }

	// localog cannot rebuild the transaction index, so it is restored even for part of a segment.
	if !stored.TxnIdxEmpty {
		name, err := download(pb.IndexType_INDEX_TYPE_TRANSACTION, f.base, f.ownAborts)
		if err != nil {
			return err
		}
		f.names = append(f.names, name)
	}
	// A hosted log's snapshots say nothing of transactions.
	snapshot := reachesEnd && has(pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT) &&
		(stored.Owner != segment.OwnerHosted || len(f.open) == 0)
	if snapshot {
		name, err := download(pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT, stored.EndOffset+1, unchanged)
		if err != nil {
			return err
		}
		f.names = append(f.names, name)
	}

	offsets, times := pb.IndexType_INDEX_TYPE_OFFSET, pb.IndexType_INDEX_TYPE_TIMESTAMP
	if f.size() > localog.MaxKafkaSegmentBytes {
		offsets, times = pb.IndexType_INDEX_TYPE_OFFSET_64, pb.IndexType_INDEX_TYPE_TIMESTAMP_64
	}
	// If transaction state is missing, Kafka must rebuild it, which it does only when there is no offset index.
	// Otherwise it would show aborted records to read_committed consumers.
	transactionsInDoubt := len(f.ended) > 0 && stored.TxnIdxEmpty || len(f.open) > 0 && !snapshot
	if f.size() != stored.Size || f.base != stored.StartOffset || !has(offsets) || !has(times) || transactionsInDoubt {
		return nil
	}
	offsetsName, err := download(offsets, f.base, unchanged)
	if err != nil {
		return err
	}
	timesName, err := download(times, f.base, unchanged)
	if err == nil && f.indexMatches(work.path(offsetsName), false) && f.indexMatches(work.path(timesName), true) {
		f.names = append(f.names, offsetsName, timesName)
	}
	return err
}

// ownAborts passes on the entries of a .txnindex whose markers are in the file.
func (f *logFile) ownAborts(w io.Writer) io.Writer {
	var rest []byte
	return segment.WriterFunc(func(data []byte) error {
		for rest = append(rest, data...); len(rest) >= abortBytes; rest = rest[abortBytes:] {
			if marker := int64(binary.BigEndian.Uint64(rest[abortMarkerOffset:])); marker >= f.base && marker < f.next {
				if _, err := w.Write(rest[:abortBytes]); err != nil {
					return err
				}
			}
		}
		return nil
	})
}

// indexMatches reports whether an index is valid for this file as a sealed segment. A copy stores whatever index it is
// given, which may for example end in Kafka's preallocated zeros.
func (f *logFile) indexMatches(path string, byTime bool) bool {
	last := localog.IndexEntry{Offset: f.base, Position: -1, Timestamp: -1}
	for e, err := range localog.ReadIndex(path) {
		ascends := e.Position > last.Position && e.Position < f.size()
		if byTime {
			ascends = e.Timestamp > last.Timestamp
		}
		if err != nil || !ascends || e.Offset < last.Offset || e.Offset >= f.next {
			return false
		}
		last = e
	}
	return !byTime || last.Timestamp == f.maxTimestamp
}
