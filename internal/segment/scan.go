package segment

import (
	"crypto/sha256"
	"encoding/binary"
	"hash"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog/batch"
)

// scan checks a log chunk by chunk, and learns what its manifest and chunk
// table need.
type scan struct {
	batches    batch.Scanner
	chunkBytes int64
	// marks are those of the chunks not yet taken; marked counts all ever made.
	marks  []Mark
	marked int64

	firstOffset, lastOffset int64
	maxTimestamp            int64
	maxBatchBytes           int64
	compacted               bool
	// legacy is true if the first batch is one that states only its last offset.
	legacy bool
	epochs ids.History
	// content hashes the chunks' checksums.
	content hash.Hash
}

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
	s.lastOffset = h.LastOffset()
	s.maxTimestamp, s.maxBatchBytes = max(s.maxTimestamp, h.MaxTimestamp), max(s.maxBatchBytes, h.Size)
	for end := position + h.Size; s.marked*s.chunkBytes <= end; s.marked++ {
		s.marks = append(s.marks, Mark{end, s.lastOffset + 1, s.maxTimestamp})
	}
	return nil
}

// take checks the next chunk, whose checksum is crc, and returns its mark.
func (s *scan) take(chunk []byte, crc uint32, last bool) (Mark, error) {
	if _, err := s.batches.Write(chunk); err != nil {
		return Mark{}, err
	}
	if last {
		if err := s.batches.Close(); err != nil {
			return Mark{}, err
		}
	}
	s.content.Write(binary.BigEndian.AppendUint32(nil, crc))
	// A chunk is longer than a header, so the batch that runs into it is known.
	mark := s.marks[0]
	s.marks = s.marks[1:]
	return mark, nil
}
