package hosted

import (
	"cmp"
	"errors"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"slices"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
)

// disk is what this package needs of log.dirs.
type disk interface {
	Partitions() []localog.Partition
	Delete(localog.Partition) error
	open(localog.Partition) (localLog, error)
	create(localog.Partition, localog.Origin) (localLog, error)
	// read finds the batches from the one that holds an offset on: at least one, and all from one segment.
	read(local localLog, offset, maxBytes int64) (batchRange, error)
	// keepFiles keeps the files of a log that is about to be replaced or removed.
	keepFiles(localog.Partition) error
}

// localLog is what this package needs of a *localog.Log.
type localLog interface {
	Partition() localog.Partition
	TopicID() [16]byte
	Dir() string
	Err() error
	Offsets() localog.Offsets
	Segments() []localog.SegmentInfo
	Epochs() []localog.EpochStart
	SetConfig(localog.Config) error
	Append([]byte, localog.AppendOptions) (localog.Appended, error)
	Sync() error
	Roll() (int64, error)
	RollIfDue() (bool, error)
	StartEpoch(int32) error
	Truncate(offset int64) error
	RestartAt(firstOffset, startOffset int64) error
	AdvanceStartOffset(int64) error
	Release(offset int64) error
}

// logDirs is the real disk.
type logDirs struct {
	*localog.Manager
	logger *slog.Logger
}

func (d logDirs) open(p localog.Partition) (localLog, error) { return d.Log(p) }

func (d logDirs) create(p localog.Partition, origin localog.Origin) (localLog, error) {
	return d.Create(p, origin)
}

// roomiest returns the log directory with the most free space.
func (d logDirs) roomiest() string {
	return slices.MaxFunc(d.Describe(), func(a, b localog.DirInfo) int { return cmp.Compare(a.FreeBytes, b.FreeBytes) }).Path
}

// keepFiles uses the name that Kafka gives a directory which it no longer serves.
func (d logDirs) keepFiles(p localog.Partition) error {
	for _, dir := range d.Describe() {
		if !slices.ContainsFunc(dir.Logs, func(info localog.LogInfo) bool { return info.Partition == p }) {
			continue
		}
		from, id := filepath.Join(dir.Path, p.String()), ids.NewID()
		to := filepath.Join(dir.Path, fmt.Sprintf("%.200s-%d.%x-stray", p.Topic, p.Index, id[:]))
		entries, err := os.ReadDir(from)
		if err == nil {
			err = os.Mkdir(to, 0o700)
		}
		for i := 0; err == nil && i < len(entries); i++ {
			if entries[i].Type().IsRegular() {
				err = keepFile(filepath.Join(from, entries[i].Name()), filepath.Join(to, entries[i].Name()))
			}
		}
		if err := errors.Join(err, durable.SyncDir(to), durable.SyncDir(dir.Path)); err != nil {
			return fmt.Errorf("keeping the local files of %s: %w", p, err)
		}
		d.logger.Warn("the files of a local log that is replaced are kept, until you remove them",
			"partition", p.String(), "dir", to)
	}
	return nil
}

// keepFile links a file. It copies the checkpoint, which a live log overwrites in place.
func keepFile(from, to string) error {
	if filepath.Base(from) != "tiercel.checkpoint" {
		return os.Link(from, to)
	}
	content, err := os.ReadFile(from)
	if err != nil {
		return err
	}
	return durable.WriteFile(to, content)
}
