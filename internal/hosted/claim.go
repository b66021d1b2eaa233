package hosted

import (
	"errors"
	"io"
	"io/fs"
	"os"
	"path/filepath"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/envelope"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/vfs"
)

// ClaimFormat is that of the file that ties a partition directory to its state.
var ClaimFormat = envelope.Format{Name: "hosted log claim", Version: 1, MaxBytes: catalog.StateFormat.MaxBytes + 4096}

const claimFile = "tiercel-claim.json"

// claim is a log's claim, or why the log has none that can be used.
type claim struct {
	logstate.Claim
	damage error
}

// readClaim returns an empty claim if there is no file.
func readClaim(files vfs.FS, dir string) *claim {
	c, path := new(claim), filepath.Join(dir, claimFile)
	file, err := files.Open(path, os.O_RDONLY)
	if errors.Is(err, fs.ErrNotExist) {
		return c
	} else if err != nil {
		return &claim{damage: err}
	}
	defer file.Close()
	text, err := io.ReadAll(io.NewSectionReader(file, 0, ClaimFormat.MaxBytes+1))
	if err == nil {
		err = ClaimFormat.Decode(path, text, &c.Claim)
	}
	if err != nil {
		return &claim{damage: err}
	}
	return c
}

// saveClaim puts a claim in force once it is durable. The caller holds the log's lock.
func (l *Log) saveClaim(c logstate.Claim) error {
	text, err := ClaimFormat.Encode(c)
	if err == nil {
		err = durable.WriteFileIn(l.logs.files, filepath.Join(l.local.Dir(), claimFile), text)
	}
	if err == nil {
		l.claim.Store(&claim{Claim: c})
	}
	return err
}

// catchUpWithClaim keeps a local log that has lost its tail from giving out
// offsets that are tiered or deleted. It runs at start-up, before any append.
func (l *Log) catchUpWithClaim() error {
	c, local := l.claim.Load(), l.snapshot()
	if !c.Owning() {
		return nil
	}
	if end := c.State.End(); local.End < end {
		l.logs.Log.Warn("a local log ends before its records in the store do, and starts again there",
			"partition", l.Partition.String(), "local_end", local.End, "offset", end)
		if err := l.logs.disk.keepFiles(l.local.Partition()); err != nil {
			return err
		}
		if err := l.local.RestartAt(end, c.State.StartOffset); err != nil {
			return err
		}
	} else if local.End == c.State.HighestTieredOffset+1 && !local.Empty() {
		// A tiered segment must not grow.
		if _, err := l.local.Roll(); err != nil {
			return err
		}
	}
	// Appends are stamped with the local log's epoch, which must be the state's.
	if history := l.snapshot().History(); history[len(history)-1].Epoch < c.State.Epoch() {
		return l.local.StartEpoch(c.State.Epoch())
	}
	return nil
}
