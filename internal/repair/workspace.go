package repair

import (
	"bufio"
	"errors"
	"fmt"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/gofrs/flock"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
)

const (
	dirMode  = 0o750
	fileMode = 0o640
	// sumsDir has, for each log file, the big-endian CRC32C of each chunk written.
	sumsDir   = "checksums-v1"
	stagedDir = "unfinished-restore"
)

// workspace holds a restore's files until they are complete. Kafka refuses to start if a log directory holds a
// directory that is not named like a partition. So the workspace is named like a stray replica, which Kafka never
// serves, and the files are in a subdirectory, which Kafka does not read.
type workspace struct {
	target, dir string
	lock        *flock.Flock
	// replaces is true if the target is there, and has no records.
	replaces bool
}

// newWorkspace fails if the partition's directory is there already.
func newWorkspace(to string, p ids.Partition) (*workspace, error) {
	if err := ids.CheckTopic(p.Topic); err != nil {
		return nil, err
	}
	if len(p.String()) > kafkafile.MaxNameBytes {
		return nil, errkind.Invalid.Errorf("the directory name %s passes %d bytes", p, kafkafile.MaxNameBytes)
	}
	if to == "" {
		return nil, errkind.Invalid.Errorf("--to is empty: name a directory")
	}
	w := workspaceOf(to, p)
	err := w.checkTarget()
	if _, staged := os.Lstat(w.path("")); errkind.Exists.Has(err) && errors.Is(staged, fs.ErrNotExist) {
		_ = os.RemoveAll(w.dir) // An earlier run was killed after its rename, before it removed the workspace.
	}
	return w, err
}

func workspaceOf(to string, p ids.Partition) *workspace {
	id := ids.HashID([]byte("tiercel restore " + p.String()))
	return &workspace{
		target: filepath.Join(to, p.String()),
		dir:    filepath.Join(to, kafkafile.SideDirName(p.Topic, p.Number, id, kafkafile.StrayDir)),
	}
}

// replacedPath is where an empty target goes just before it is replaced.
func (w *workspace) replacedPath() string { return filepath.Join(w.dir, "replaced") }

func (w *workspace) checkTarget() error {
	_, err := os.Lstat(w.target)
	if err == nil {
		return errkind.Exists.Errorf("%q already exists, and is never overwritten: move it away, or restore to another directory", w.target)
	} else if errors.Is(err, fs.ErrNotExist) {
		return nil
	}
	return err
}

func (w *workspace) open() error {
	if err := mkdirDurably(filepath.Dir(w.dir)); err != nil {
		return err
	}
	for _, dir := range []string{w.dir, w.path(""), filepath.Join(w.dir, sumsDir)} {
		if err := os.Mkdir(dir, dirMode); errors.Is(err, fs.ErrExist) {
			if info, err := os.Lstat(dir); err != nil || !info.IsDir() {
				return errkind.Exists.Errorf("%q is in the way, and is not an unfinished restore", dir)
			}
		} else if err != nil {
			return err
		}
	}
	w.lock = flock.New(filepath.Join(w.dir, "restore.lock"))
	if locked, err := w.lock.TryLock(); err != nil || locked {
		return err
	}
	return errkind.Precondition.Errorf("another restore is writing %q", w.target)
}

func mkdirDurably(dir string) error {
	if _, err := os.Stat(dir); !errors.Is(err, fs.ErrNotExist) || dir == filepath.Dir(dir) {
		return err
	}
	if err := mkdirDurably(filepath.Dir(dir)); err != nil {
		return err
	}
	if err := os.Mkdir(dir, dirMode); err != nil && !errors.Is(err, fs.ErrExist) {
		return err
	}
	return durable.SyncDir(filepath.Dir(dir))
}

func (w *workspace) close() { _ = w.lock.Close() }

func (w *workspace) path(name string) string { return filepath.Join(w.dir, stagedDir, name) }

// sumsPath names a log file's checksums after the copy and position that its bytes came from. A restore with other
// arguments therefore keeps only the bytes that it would have written itself.
func (w *workspace) sumsPath(copyID ids.ID, start int64) string {
	return filepath.Join(w.dir, sumsDir, fmt.Sprintf("%x-%d", copyID[:], start))
}

// write replaces a file of the partition, and syncs it.
func (w *workspace) write(name string, fill func(io.Writer) error) error {
	file, err := os.OpenFile(w.path(name), os.O_WRONLY|os.O_CREATE|os.O_TRUNC, fileMode)
	if err != nil {
		return err
	}
	buffered := bufio.NewWriter(file)
	err = fill(buffered)
	if err == nil {
		err = errors.Join(buffered.Flush(), file.Sync())
	}
	return errors.Join(err, file.Close())
}

func (w *workspace) rename(from, to string) error { return os.Rename(w.path(from), w.path(to)) }

// publish renames the staged directory to the partition's name. First it removes what an earlier run has left, which is
// every file not in names, and writes the small files.
func (w *workspace) publish(names []string, small map[string][]byte) error {
	wanted := map[string]bool{}
	for _, name := range names {
		wanted[name] = true
	}
	entries, err := os.ReadDir(w.path(""))
	for _, entry := range entries {
		if !wanted[entry.Name()] {
			err = errors.Join(err, os.RemoveAll(w.path(entry.Name())))
		}
	}
	for name, content := range small {
		err = errors.Join(err, w.write(name, func(file io.Writer) error { _, err := file.Write(content); return err }))
	}
	if err == nil && w.replaces {
		err = errors.Join(os.RemoveAll(w.replacedPath()), os.Rename(w.target, w.replacedPath()))
	}
	if err := errors.Join(err, durable.SyncDir(w.path("")), w.checkTarget()); err != nil {
		return err
	}
	if err := os.Rename(w.path(""), w.target); err != nil {
		return err
	}
	if err := durable.SyncDir(filepath.Dir(w.target)); err != nil {
		return err
	}
	return os.RemoveAll(w.dir)
}
