package segment

import (
	"crypto/sha256"
	"encoding/binary"
	"hash"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/txn"
	"github.com/tiercel/tiercel/localog/batch"
)

// scan checks a log chunk by chunk, and learns what its manifest and chunk
// table need.
type scan struct {
	batches    batch.Scanner
	chunkBytes int64
	// marks has the marks of the chunks that take has not yet returned. marked counts every mark made so
	// far.
	marks  []Mark
	marked int64

	firstOffset, lastOffset int64
	maxTimestamp            int64
	maxBatchBytes           int64
	compacted               bool
	// legacy is true if the first batch has magic 0 or 1, whose header gives only the last offset.
	legacy bool
	epochs ids.History
	// content hashes the chunks' checksums.
	content hash.Hash

	// transactions stops growing once it is past maxManifestTransactions.
	transactions txn.Builder
	// chunk is being checked, and begins at chunkStart in the log.
	chunk      []byte
	chunkStart int64
	// marker is a control batch at position markerStart whose type is not yet known. markerBytes has what
	// has been read of its records.
	marker      *batch.Header
	markerStart int64
	markerBytes []byte
}

// maxManifestTransactions keeps a manifest small, since every cold read fetches it.
const maxManifestTransactions = 1024

func newScan(chunkBytes int64) *scan {
	s := &scan{chunkBytes: chunkBytes, maxTimestamp: -1, content: sha256.New()}
	s.marks, s.marked = []Mark{{MaxTimestampBefore: -1}}, 1
	s.batches.OnBatch = s.onBatch
	return s
}

func (s *scan) onBatch(position int64, h batch.Header) error {
	if position == 0 {
		s.firstOffset, s.legacy = h.BaseOffset, h.Magic < 2
	}
	if h.Magic >= 2 && (position > 0 && h.BaseOffset != s.lastOffset+1 || h.Count <= h.LastOffsetDelta) {
		s.compacted = true
	}
	// Batches from before epochs existed count as epoch 0.
	if epoch := max(h.LeaderEpoch, 0); (len(s.epochs) == 0 || epoch > s.epochs[len(s.epochs)-1].Epoch) && len(s.epochs) <= maxEpochs {
		s.epochs = append(s.epochs, ids.EpochStart{Epoch: epoch, Offset: h.BaseOffset})
	}
	if h.IsTransactional() && s.transactions.Len() <= maxManifestTransactions {
		if h.IsControl() {
			s.marker, s.markerStart, s.markerBytes = new(h), position, s.markerBytes[:0]
			s.readMarker()
		} else {
			s.transactions.Add(h, nil)
		}
	}
	s.lastOffset = h.LastOffset()
	s.maxTimestamp, s.maxBatchBytes = max(s.maxTimestamp, h.MaxTimestamp), max(s.maxBatchBytes, h.Size)
	for end := position + h.Size; s.marked*s.chunkBytes <= end; s.marked++ {
		s.marks = append(s.marks, Mark{end, s.lastOffset + 1, s.maxTimestamp})
	}
	return nil
}

// readMarker collects a control batch's first bytes from the current chunk. They may continue in the next
// one.
func (s *scan) readMarker() {
	wanted := min(s.marker.Size-batch.HeaderSize, txn.MarkerBytes)
	rest := s.chunk[s.markerStart+batch.HeaderSize+int64(len(s.markerBytes))-s.chunkStart:]
	s.markerBytes = append(s.markerBytes, rest[:min(len(rest), int(wanted)-len(s.markerBytes))]...)
	if len(s.markerBytes) == int(wanted) {
		s.transactions.Add(*s.marker, s.markerBytes)
		s.marker = nil
	}
}

// take checks the next chunk, whose checksum is crc, and returns its mark.
func (s *scan) take(chunk []byte, crc uint32, last bool) (Mark, error) {
	s.chunk, s.chunkStart = chunk, s.chunkStart+int64(len(s.chunk))
	if s.marker != nil {
		s.readMarker()
	}
	if _, err := s.batches.Write(chunk); err != nil {
		return Mark{}, err
	}
	if last {
		if err := s.batches.Close(); err != nil {
			return Mark{}, err
		}
	}
	s.content.Write(binary.BigEndian.AppendUint32(nil, crc))
	// The mark exists: a chunk is longer than a header, so the header of any batch that runs into it has
	// been read.
	mark := s.marks[0]
	s.marks = s.marks[1:]
	return mark, nil
}
