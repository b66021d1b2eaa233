package repair

import (
	"context"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"
	"slices"
	"strings"

	"github.com/dustin/go-humanize"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/vfs"
)

// replica is an empty directory that a new broker has made, and what goes there.
type replica struct {
	plan
	work  *workspace
	newID ids.ID
}

// RestoreDirs fills the empty partitions in the log directories of a broker that is stopped. All
// replicas of a partition get the same bytes. It writes nothing unless all of them fit.
func (r *Recovery) RestoreDirs(ctx context.Context, dirs []string) (*RecoveryReport, error) {
	report, done := r.newReport(), &meter{report: r.Progress}
	var replicas []replica
	byDir := map[string][]replica{}
	for _, dir := range dirs {
		lock, err := lockLogDir(dir)
		if err != nil {
			return report, err
		}
		defer lock.Close()
		found, needed := r.findReplicas(ctx, dir, report), int64(0)
		for _, one := range found {
			done.total, needed = done.total+one.bytes(), needed+one.bytes()-logBytes(one.work.path(""))
		}
		if _, free, err := durable.Disk.Space(dir); err != nil {
			return report, err
		} else if needed > free {
			return report, errkind.Exhausted.Errorf("%q needs %s more, and has %s free: --from-time restores less",
				dir, humanize.IBytes(uint64(needed)), humanize.IBytes(uint64(free)))
		}
		replicas, byDir[dir] = append(replicas, found...), found
	}
	for dir, found := range byDir {
		if err := recordStarts(dir, found); err != nil {
			return report, err
		}
	}
	for _, one := range replicas {
		restored, err := r.restoreReplica(ctx, one, done)
		if ctx.Err() != nil {
			return report, ctx.Err()
		} else if report.fail(one.Partition.String(), err) {
			continue
		}
		report.Partitions, report.Bytes = report.Partitions+1, report.Bytes+restored.Bytes
		for _, open := range restored.OpenTransactions {
			report.Notes = append(report.Notes, Finding{one.Partition.String(),
				fmt.Sprintf("the transaction at offset %d is aborted, since its end had not been tiered", open.FirstOffset)})
		}
	}
	return report, nil
}

func lockLogDir(dir string) (io.Closer, error) {
	lock, err := durable.Disk.Lock(filepath.Join(dir, ".lock"), true)
	if errors.Is(err, vfs.ErrLocked) {
		return nil, errkind.Precondition.Errorf("a broker is using %q: stop it first", dir)
	} else if !errors.Is(err, fs.ErrNotExist) {
		return lock, err
	}
	// Kafka removes that file when it stops.
	if _, err := os.Stat(filepath.Join(dir, "meta.properties")); err != nil {
		return nil, errkind.Invalid.Errorf("%q is not one of a broker's log.dirs: %w", dir, err)
	}
	file, err := os.OpenFile(filepath.Join(dir, ".lock"), os.O_CREATE, fileMode)
	if err != nil {
		return nil, err
	}
	_ = file.Close()
	return lockLogDir(dir)
}

func (r *Recovery) findReplicas(ctx context.Context, dir string, report *RecoveryReport) (found []replica) {
	present := false
	for _, t := range r.topics {
		for number := range t.Partitions {
			p := t.Place(number)
			work, newID, err := openEmpty(dir, p)
			present = present || !errors.Is(err, fs.ErrNotExist)
			var planned plan
			switch {
			case errors.Is(err, fs.ErrNotExist):
				continue // It is on other brokers.
			case errors.Is(err, errHasRecords):
				report.Notes = append(report.Notes, Finding{p.String(), "it has records already, and is left as it is"})
				continue
			case err == nil:
				planned, err = r.plan(ctx, p)
			}
			if !report.fail(p.String(), err) && planned.wanted.until > 0 {
				found = append(found, replica{planned, work, newID})
			}
		}
	}
	if !present {
		report.Notes = append(report.Notes, Finding{dir, "it has none of the partitions, which --prepare creates"})
	}
	return found
}

// recordStarts tells the broker where each log starts, since a first batch may begin with deleted records.
func recordStarts(dir string, replicas []replica) error {
	path := filepath.Join(dir, "log-start-offset-checkpoint")
	var entries []string
	text, err := os.ReadFile(path)
	if err == nil {
		entries, err = kafkafile.ParseList(text)
	}
	if err != nil && !errors.Is(err, fs.ErrNotExist) {
		return fmt.Errorf("%q: %w", path, err)
	}
	for _, one := range replicas {
		name := fmt.Sprintf("%s %d ", one.Partition.Topic, one.Partition.Number)
		entries = slices.DeleteFunc(entries, func(entry string) bool { return strings.HasPrefix(entry, name) })
		entries = append(entries, fmt.Sprint(name, one.wanted.from))
	}
	return durable.WriteFile(path, kafkafile.FormatList(entries))
}

var errHasRecords = errors.New("the partition has records")

// openEmpty returns a workspace that will replace a partition's empty directory, and the id that Kafka gave it.
func openEmpty(dir string, p ids.Partition) (_ *workspace, newID ids.ID, _ error) {
	work := workspaceOf(dir, p)
	work.replaces = true
	// An earlier run may have been killed between its two renames.
	if _, err := os.Lstat(work.target); errors.Is(err, fs.ErrNotExist) {
		if err := os.Rename(work.replacedPath(), work.target); err != nil {
			return nil, newID, err
		}
	}
	text, err := os.ReadFile(filepath.Join(work.target, kafkafile.PartitionMetadata))
	if err != nil {
		return nil, newID, fmt.Errorf("its topic id cannot be read: %v", err) //nolint:errorlint // It must not count as absent.
	}
	idText, err := kafkafile.ParseTopicID(text)
	if err == nil {
		newID, err = ids.ParseID(idText)
	}
	switch {
	case err != nil:
	case newID == p.TopicID:
		err = errors.New("it belongs to the original topic: restore into a new cluster")
	case logBytes(work.target) > 0:
		err = errors.Join(errHasRecords, os.RemoveAll(work.dir))
	}
	return work, newID, err
}

// logBytes returns the size of the logs in a directory. A preallocated log with no batch counts as empty.
func logBytes(dir string) (bytes int64) {
	entries, _ := os.ReadDir(dir)
	for _, entry := range entries {
		info, err := entry.Info()
		if err == nil && strings.HasSuffix(entry.Name(), kafkafile.Log) && !startsWithZeros(filepath.Join(dir, entry.Name())) {
			bytes += info.Size()
		}
	}
	return bytes
}

// startsWithZeros looks at the first batch's offset and length, of which the length is never 0.
func startsWithZeros(path string) bool {
	file, err := os.Open(path)
	if err != nil {
		return false
	}
	defer file.Close()
	var start [12]byte
	_, err = io.ReadFull(file, start[:])
	return err == nil && start == [12]byte{}
}

func (r *Recovery) restoreReplica(ctx context.Context, one replica, done *meter) (Restored, error) {
	var counted int64
	progress := func(bytes, _ int64) { done.add(bytes - counted); counted = bytes }
	options := RestoreOptions{AsTopicID: one.newID, Progress: progress, intoNewCluster: true}
	return r.write(ctx, one.work, one.lineage, storedTail{}, one.wanted, options)
}
