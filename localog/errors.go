package localog

import (
	"errors"
	"fmt"
	"syscall"

	"github.com/tiercel/tiercel/internal/vfs"
	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/localog/internal/files"
)

// Errors are wrapped; match them with errors.Is.
var (
	// ErrOutOfRange means that an offset is not in the local log, or that the
	// log was truncated under a reader.
	ErrOutOfRange = errors.New("offset out of range")
	// ErrDeleted is the ErrOutOfRange for an offset below the log start offset.
	ErrDeleted = fmt.Errorf("%w (deleted)", ErrOutOfRange)
	// ErrTiered is the ErrOutOfRange for an offset that is in the log, but no longer on this disk.
	ErrTiered = fmt.Errorf("%w (not on this disk)", ErrOutOfRange)
	// ErrPastEnd is the ErrOutOfRange for an offset past the end of the log.
	ErrPastEnd = fmt.Errorf("%w (past the end)", ErrOutOfRange)
	// ErrTooLarge means that a batch exceeds max.message.bytes, or that an append exceeds segment.bytes.
	ErrTooLarge = errors.New("append too large")
	// ErrInvalidBatch means that the bytes of an append are not acceptable batches.
	ErrInvalidBatch = errors.New("invalid record batch")
	// ErrOffsetMismatch means that an append does not fit at the end of the log.
	ErrOffsetMismatch = errors.New("offset mismatch")
	// ErrInvalidArgument means that a setting, name or epoch is not allowed.
	ErrInvalidArgument = errors.New("invalid argument")
	// ErrDiskFull means that there was no room. The log has lost nothing, and
	// the same call works once there is.
	ErrDiskFull = errors.New("disk full")
	// ErrCorrupt matches every [CorruptError].
	ErrCorrupt = errors.New("log is damaged")
	// ErrOffline means that the log or its directory has failed. It comes with
	// its cause, which may be a [CorruptError].
	ErrOffline = errors.New("log is offline")
	// ErrClosed means that the log, manager or range was closed, or the log deleted.
	ErrClosed = errors.New("log is closed")
	// ErrNotFound means that there is no such log.
	ErrNotFound = errors.New("no such log")
	// ErrExists means that the log to be created is there already.
	ErrExists = errors.New("log already exists")
	// ErrLocked means that Kafka or another user of this package has the directory open.
	ErrLocked = vfs.ErrLocked
)

// CorruptError says where a log is damaged.
type CorruptError struct {
	Path     string
	Position int64
	Reason   string
}

func (e *CorruptError) Error() string {
	return fmt.Sprintf("%s is damaged at position %d: %s", e.Path, e.Position, e.Reason)
}

// Unwrap returns [ErrCorrupt].
func (e *CorruptError) Unwrap() error { return ErrCorrupt }

// inFile turns a batch.CorruptError, whose position counts from start, into a CorruptError in the file at path.
func inFile(err error, path string, start int64) error {
	if corrupt, ok := errors.AsType[*batch.CorruptError](err); ok {
		return &CorruptError{path, start + corrupt.Position, corrupt.Reason}
	}
	return err
}

// isFull reports whether a write found no room. A failed sync does not count, whatever its cause.
func isFull(err error) bool {
	return !errors.Is(err, files.ErrSync) && (errors.Is(err, syscall.ENOSPC) || errors.Is(err, syscall.EDQUOT))
}

// isTransient reports whether a failed write did no harm and may work later.
func isTransient(err error) bool {
	return isFull(err) || errors.Is(err, syscall.EMFILE) || errors.Is(err, syscall.ENFILE)
}

func markFull(err error) error {
	if isFull(err) && !errors.Is(err, ErrDiskFull) {
		return fmt.Errorf("%w: %w", ErrDiskFull, err)
	}
	return err
}
