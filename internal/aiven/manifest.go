package aiven

import (
	"bytes"
	"encoding/json"
	"errors"
	"fmt"
	"math"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/txn"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	// version is the only version of the manifest that the plugin has written.
	version          = "1"
	maxManifestBytes = 2 << 20
	// icebergMagic begins the Puffin file that stands for a manifest in the plugin's Iceberg mode.
	icebergMagic = "PFA1"
)

// manifest has the fields of a .rsm-manifest that a reader needs. Kafka keeps sizes in 32 bits.
type manifest struct {
	Compression    bool        `json:"compression"`
	ChunkIndex     *chunkIndex `json:"chunkIndex"`
	SegmentIndexes struct {
		Offset           *indexRange `json:"offset"`
		Timestamp        *indexRange `json:"timestamp"`
		ProducerSnapshot *indexRange `json:"producerSnapshot"`
		LeaderEpoch      *indexRange `json:"leaderEpoch"`
		Transaction      *indexRange `json:"transaction"`
	} `json:"segmentIndexes"`
	Encryption *encryption `json:"encryption"`
	Metadata   struct {
		RemoteLogSegmentID struct {
			ID               ids.ID `json:"id"`
			TopicIDPartition struct {
				TopicID        ids.ID `json:"topicId"`
				TopicPartition struct {
					Topic     string `json:"topic"`
					Partition int32  `json:"partition"`
				} `json:"topicPartition"`
			} `json:"topicIdPartition"`
		} `json:"remoteLogSegmentId"`
		StartOffset         int64           `json:"startOffset"`
		EndOffset           int64           `json:"endOffset"`
		MaxTimestampMs      int64           `json:"maxTimestampMs"`
		EventTimestampMs    int64           `json:"eventTimestampMs"`
		BrokerID            int32           `json:"brokerId"`
		SegmentLeaderEpochs map[int32]int64 `json:"segmentLeaderEpochs"`
	} `json:"remoteLogSegmentMetadata"`
}

// indexRange is where an index is stored in the .indexes object.
type indexRange struct {
	Position int32 `json:"position"`
	Size     int32 `json:"size"`
}

// parseManifest describes the segment that s names, and completes s, which then reads it.
func parseManifest(text []byte, s *stored) (*segment.Manifest, error) {
	key := s.url(segment.ManifestName)
	if bytes.HasPrefix(text, []byte(icebergMagic)) {
		return nil, icebergError(key)
	} else if len(text) > maxManifestBytes {
		return nil, errkind.Precondition.Errorf("%s is larger than the limit of %d bytes", key, maxManifestBytes)
	}
	// Another version may give the other fields other types, so the version is read alone first.
	var versioned struct {
		Version json.RawMessage `json:"version"`
	}
	err := json.Unmarshal(text, &versioned)
	switch {
	case err != nil:
	case versioned.Version == nil:
		err = errors.New("it has no version")
	case string(versioned.Version) != `"`+version+`"`:
		return nil, errkind.Precondition.Errorf("%s has version %.40q of Aiven's format, and this release reads version %s",
			key, bytes.Trim(versioned.Version, `"`), version)
	}
	var given manifest
	if err == nil {
		err = json.Unmarshal(text, &given)
	}
	var m *segment.Manifest
	if err == nil {
		m, err = given.describe(s)
	}
	if errors.Is(err, errTooManyChunks) {
		return nil, errkind.Precondition.Errorf("%s cannot be read: %w", key, err)
	} else if err != nil {
		return nil, errkind.DataLoss.Errorf("%s is damaged: %.300s", key, err.Error())
	}
	m.CopyID = ids.HashID(text)
	return m, nil
}

func icebergError(key string) error {
	return errkind.Precondition.Errorf("%s is from the Iceberg mode of Aiven's plugin (segment.format=iceberg), "+
		"and Tiercel reads only its Kafka format", key)
}

// describe checks every number that a reader uses as a position or as the size of an allocation.
func (given *manifest) describe(s *stored) (*segment.Manifest, error) {
	meta := given.Metadata
	partition := meta.RemoteLogSegmentID.TopicIDPartition
	m := &segment.Manifest{
		Topic: partition.TopicPartition.Topic, TopicID: partition.TopicID, Partition: partition.TopicPartition.Partition,
		ID: meta.RemoteLogSegmentID.ID, StartOffset: meta.StartOffset, EndOffset: meta.EndOffset,
		MaxTimestampMs: meta.MaxTimestampMs, EventTimestampMs: meta.EventTimestampMs, BrokerID: meta.BrokerID,
		LeaderEpochs: ids.HistoryOf(meta.SegmentLeaderEpochs),
		// Kafka ends a segment's range just before the next segment's base offset.
		ExactRange: true,
	}
	switch {
	case m.SegmentID() != s.id || m.StartOffset != s.startOffset:
		return nil, errors.New("it describes another segment")
	case given.ChunkIndex == nil:
		return nil, errors.New("it has no chunkIndex")
	case m.StartOffset > math.MaxInt64-math.MaxUint32:
		return nil, fmt.Errorf("startOffset %d is too large", m.StartOffset)
	}
	if err := segment.CheckRange(m.StartOffset, m.EndOffset, m.LeaderEpochs); err != nil {
		return nil, err
	}
	s.compressed, s.encryption = given.Compression, given.Encryption
	var err error
	s.chunks, err = given.ChunkIndex.parse(s.compressed, s.overhead())
	if err != nil {
		return nil, fmt.Errorf("chunkIndex: %w", err)
	}
	// The format does not record the largest batch, so the log's size is the only bound.
	m.Size, m.MaxBatchBytes, m.DataBytes = s.chunks.plainBytes, s.chunks.plainBytes, s.chunks.storedBytes
	if m.Size == 0 {
		m.Empty, m.EndsEarly, m.Transactions = true, true, new(txn.Summary)
	}
	if err := given.describeIndexes(m, s); err != nil {
		return nil, fmt.Errorf("segmentIndexes: %w", err)
	}
	m.SetForeign(s.describe())
	return m, nil
}

func (given *manifest) describeIndexes(m *segment.Manifest, s *stored) error {
	all := given.SegmentIndexes
	m.TxnIdxEmpty = all.Transaction == nil || all.Transaction.Size == 0
	for _, index := range []struct {
		kind pb.IndexType
		at   *indexRange
	}{
		{pb.IndexType_INDEX_TYPE_OFFSET, all.Offset}, {pb.IndexType_INDEX_TYPE_TIMESTAMP, all.Timestamp},
		{pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT, all.ProducerSnapshot},
		{pb.IndexType_INDEX_TYPE_LEADER_EPOCH, all.LeaderEpoch}, {pb.IndexType_INDEX_TYPE_TRANSACTION, all.Transaction},
	} {
		name := segment.IndexNames[index.kind]
		if index.at == nil && index.kind == pb.IndexType_INDEX_TYPE_TRANSACTION {
			continue
		} else if index.at == nil {
			return fmt.Errorf("the %s is missing", name)
		}
		f := frame{position: int64(index.at.Position), storedBytes: int64(index.at.Size)}
		if f.storedBytes != 0 {
			f.plainBytes = f.storedBytes - s.overhead()
		}
		if f.position < 0 || f.plainBytes < 0 {
			return fmt.Errorf("the %s has %d bytes at position %d", name, f.storedBytes, f.position)
		}
		s.indexes = append(s.indexes, f)
		m.Indexes = append(m.Indexes, segment.StoredIndex{Type: name, Size: f.plainBytes})
		m.IndexesBytes = max(m.IndexesBytes, f.position+f.storedBytes)
	}
	return nil
}
