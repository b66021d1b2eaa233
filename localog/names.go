package localog

import (
	"crypto/rand"
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"

	"github.com/tiercel/tiercel/internal/kafkafile"
)

const (
	metadataFile   = kafkafile.PartitionMetadata
	epochsFile     = kafkafile.LeaderEpochs
	checkpointFile = "tiercel.checkpoint"
	restartFile    = "tiercel.restart-epochs"
	journalFile    = "tiercel.downgrade"
	catalogFile    = "tiercel.partitions"
	lockFile       = ".lock"
	brokerFile     = "meta.properties"

	logSuffix      = kafkafile.Log
	rolledSuffix   = ".log.after-" // followed by the offset at which the segment before must end
	reindexSuffix  = ".reindex"
	deletedSuffix  = kafkafile.Deleted
	txnSuffix      = kafkafile.TxnIndex
	snapshotSuffix = kafkafile.Snapshot
)

// maxTextBytes bounds the small text files that are read whole.
const maxTextBytes = 64 << 20

// segmentStem returns the path of a segment's files, without a suffix.
func segmentStem(dir string, base int64) string {
	return filepath.Join(dir, kafkafile.Name(base, ""))
}

// Partition names a log.
type Partition struct {
	Topic string
	Index int32
}

// String returns the name of the partition's directory.
func (p Partition) String() string { return p.Topic + "-" + strconv.Itoa(int(p.Index)) }

var topicPattern = regexp.MustCompile(`^[a-zA-Z0-9._-]{1,249}$`)

func (p Partition) validate() error {
	switch {
	case !topicPattern.MatchString(p.Topic) || p.Topic == "." || p.Topic == "..":
		return fmt.Errorf(`%w: topic %.300q must be 1 to 249 letters, digits, '.', '_' or '-', and not "." or ".."`, ErrInvalidArgument, p.Topic)
	case p.Index < 0:
		return fmt.Errorf("%w: partition %d is negative", ErrInvalidArgument, p.Index)
	case len(p.String()) > kafkafile.MaxNameBytes:
		return fmt.Errorf("%w: the directory name %s passes %d bytes", ErrInvalidArgument, p, kafkafile.MaxNameBytes)
	}
	return nil
}

func parsePartition(name string) (p Partition, ok bool) {
	p.Topic, p.Index, _, _ = kafkafile.ParseDirName(name)
	if p.validate() != nil || p.String() != name {
		return Partition{}, false
	}
	return p, true
}

// deletedName returns a fresh name for a directory that Kafka and [Manager] both remove at start-up.
func (p Partition) deletedName() string {
	var id [16]byte
	rand.Read(id[:])
	return kafkafile.SideDirName(p.Topic, p.Index, id, kafkafile.DeleteDir)
}
