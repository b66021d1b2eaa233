package localog

import (
	"cmp"
	"errors"
	"io/fs"
	"path/filepath"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog/internal/index"
)

// RestartAt removes every record and epoch. The next append gets firstOffset,
// and the records from startOffset up to it are taken to be kept elsewhere. A
// crash during it leaves the old log or the new.
//
// A replica must know the epochs of those records, so it uses [Log.RestartWithEpochs].
func (l *Log) RestartAt(firstOffset, startOffset int64) error {
	return l.RestartWithEpochs(firstOffset, startOffset, nil)
}

// RestartWithEpochs is [Log.RestartAt], and in the same step gives the log the
// leader epochs of the records from startOffset up to firstOffset.
func (l *Log) RestartWithEpochs(firstOffset, startOffset int64, epochs []EpochStart) error {
	origin := Origin{FirstOffset: firstOffset, StartOffset: startOffset}
	if err := cmp.Or(origin.validate(), checkAscending(epochs)); err != nil {
		return err
	}
	return l.exclusively(func() error { return l.restart(origin, epochs) })
}

func (l *Log) restart(origin Origin, epochs []EpochStart) error {
	if err := l.Sync(); err != nil {
		return err
	}
	epochs = epochsBefore(epochsFrom(epochs, origin.StartOffset), origin.FirstOffset)
	if err := l.stageEpochs(epochs); err != nil {
		return l.writeFailed(err)
	}
	if err := l.save(restartPoint(l.saved.Generation+1, origin)); err != nil {
		return l.goOffline(err)
	}
	s := l.newSegment(origin.FirstOffset, l.pool.File(segmentStem(l.dir, origin.FirstOffset)+logSuffix))
	s.resetIndexes(l.pool, false)
	l.mu.Lock()
	replaced := l.replaceSegments(0, s)
	l.epochs, l.contiguous, l.highWatermark = append([]EpochStart(nil), epochs...), true, origin.FirstOffset
	l.mu.Unlock()
	for _, old := range replaced {
		old.close()
	}
	err := l.replaceFiles(origin.FirstOffset)
	if err == nil {
		err = l.checkpoint()
	}
	if err == nil {
		err = l.pool.Remove(filepath.Join(l.dir, restartFile))
	}
	if err != nil {
		return l.goOffline(err)
	}
	return nil
}

// stageEpochs stores the epochs that a restart will leave. They take effect once the checkpoint has recorded it.
func (l *Log) stageEpochs(epochs []EpochStart) error {
	path := filepath.Join(l.dir, restartFile)
	if len(epochs) == 0 {
		return cmp.Or(l.pool.Remove(path), l.pool.SyncDir(l.dir))
	}
	return l.pool.ReplaceFile(path, formatEpochs(epochs))
}

// replaceFiles replaces every segment by an empty one at base, and the epochs by the staged ones, once the checkpoint
// has recorded the restart. It can be repeated after a crash.
func (l *Log) replaceFiles(base int64) error {
	names, err := l.pool.List(l.dir)
	if err != nil {
		return err
	}
	for _, name := range names {
		_, suffix, ofSegment := kafkafile.ParseName(name)
		// Readers may still have a released segment.
		if ofSegment && filepath.Ext(suffix) != deletedSuffix || name == epochsFile {
			if err := l.pool.Remove(filepath.Join(l.dir, name)); err != nil {
				return err
			}
		}
	}
	for _, suffix := range []string{logSuffix, index.Format{}.Suffix(), index.Format{Time: true}.Suffix()} {
		file := l.pool.NewFile(segmentStem(l.dir, base) + suffix)
		err := file.Touch()
		file.Retire()
		if err != nil {
			return err
		}
	}
	staged, err := l.pool.ReadFile(filepath.Join(l.dir, restartFile), maxTextBytes)
	if errors.Is(err, fs.ErrNotExist) {
		return l.pool.SyncDir(l.dir)
	} else if err != nil {
		return err
	}
	return l.pool.ReplaceFile(filepath.Join(l.dir, epochsFile), staged) // This syncs the directory too.
}
