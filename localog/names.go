package localog

import (
	"crypto/rand"
	"fmt"
	"path/filepath"
	"regexp"
	"strconv"
	"strings"
)

const (
	metadataFile   = "partition.metadata"
	epochsFile     = "leader-epoch-checkpoint"
	checkpointFile = "tiercel.checkpoint"
	journalFile    = "tiercel.downgrade"
	catalogFile    = "tiercel.partitions"
	lockFile       = ".lock"
	brokerFile     = "meta.properties"

	logSuffix      = ".log"
	rolledSuffix   = ".log.after-" // followed by the offset at which the segment before must end
	reindexSuffix  = ".reindex"
	deletedSuffix  = ".deleted"
	txnSuffix      = ".txnindex"
	snapshotSuffix = ".snapshot"

	baseDigits   = 20
	maxNameBytes = 255
)

// segmentStem returns the path of a segment's files, without a suffix.
func segmentStem(dir string, base int64) string {
	return filepath.Join(dir, fmt.Sprintf("%0*d", baseDigits, base))
}

// parseSegmentName splits the name of any file that belongs to a segment.
func parseSegmentName(name string) (base int64, suffix string, ok bool) {
	if len(name) <= baseDigits || name[baseDigits] != '.' {
		return 0, "", false
	}
	n, err := strconv.ParseUint(name[:baseDigits], 10, 63)
	return int64(n), name[baseDigits:], err == nil
}

// Partition names a log.
type Partition struct {
	Topic string
	Index int32
}

// String returns the name of the partition's directory.
func (p Partition) String() string { return p.Topic + "-" + strconv.Itoa(int(p.Index)) }

var (
	topicPattern      = regexp.MustCompile(`^[a-zA-Z0-9._-]{1,249}$`)
	deletedDirPattern = regexp.MustCompile(`-[0-9]+\.[0-9a-f]{32}-delete$`)
)

func (p Partition) validate() error {
	switch {
	case !topicPattern.MatchString(p.Topic) || p.Topic == "." || p.Topic == "..":
		return fmt.Errorf(`%w: topic %.300q must be 1 to 249 letters, digits, '.', '_' or '-', and not "." or ".."`, ErrInvalidArgument, p.Topic)
	case p.Index < 0:
		return fmt.Errorf("%w: partition %d is negative", ErrInvalidArgument, p.Index)
	case len(p.String()) > maxNameBytes:
		return fmt.Errorf("%w: the directory name %s passes %d bytes", ErrInvalidArgument, p, maxNameBytes)
	}
	return nil
}

func parsePartition(name string) (p Partition, ok bool) {
	dash := strings.LastIndexByte(name, '-')
	n, err := strconv.ParseInt(name[dash+1:], 10, 32)
	if dash < 0 || err != nil {
		return Partition{}, false
	}
	p = Partition{name[:dash], int32(n)}
	if p.validate() != nil || p.String() != name {
		return Partition{}, false
	}
	return p, true
}

// deletedName returns a fresh name for a directory that Kafka and [Manager] both remove at start-up.
func (p Partition) deletedName() string {
	var id [16]byte
	rand.Read(id[:])
	suffix := fmt.Sprintf("-%d.%x-delete", p.Index, id)
	return p.Topic[:min(len(p.Topic), maxNameBytes-len(suffix))] + suffix
}
