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

// An entry of a .txnindex, and the place in it of its abort marker's offset.
const (
	abortBytes        = 34
	abortMarkerOffset = 18
)

// writeIndexes restores those that are right for the file. Kafka rebuilds all of
// them, and the producers' state, for a segment that has no offset index.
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

	// localog rebuilds the other indexes and not this one, so a cut file needs it too.
	if !stored.TxnIdxEmpty {
		name, err := download(pb.IndexType_INDEX_TYPE_TRANSACTION, f.base, f.ownAborts)
		if err != nil {
			return err
		}
		f.names = append(f.names, name)
	}
	snapshot := reachesEnd && has(pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT)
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
	// Kafka would trust the offset index, and show aborted records to read_committed.
	transactionsInDoubt := len(f.ended) > 0 && stored.TxnIdxEmpty || len(f.open) > 0 && !snapshot
	if f.size() != stored.Size || f.base != stored.StartOffset || !has(offsets) || !has(times) || transactionsInDoubt {
		return nil
	}
	offsetsName, err := download(offsets, f.base, unchanged)
	if err != nil {
		return err
	}
	timesName, err := download(times, f.base, unchanged)
	if err == nil && f.fits(work.path(offsetsName), false) && f.fits(work.path(timesName), true) {
		f.names = append(f.names, offsetsName, timesName)
	}
	return err
}

// ownAborts passes on the entries of a .txnindex whose markers are in the file.
func (f *logFile) ownAborts(w io.Writer) io.Writer {
	var rest []byte
	return writerFunc(func(data []byte) error {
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

// fits turns down an index that is not that of a sealed segment like this one,
// such as one with Kafka's preallocated zeros. A copy stores what it is handed.
func (f *logFile) fits(path string, byTime bool) bool {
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
