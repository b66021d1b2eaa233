package store

import "errors"

// Drivers wrap these errors; match them with errors.Is.
var (
	// ErrNotFound means that the bucket exists and the key does not.
	ErrNotFound = errors.New("no such object")
	// ErrExists means that a write with IfAbsent found its key taken.
	ErrExists = errors.New("object already exists")
	// ErrRange means that the object is shorter than the range asked for.
	ErrRange = errors.New("range passes the end of the object")
	// ErrChecksum means that a body did not match its CRC32C or its size.
	ErrChecksum = errors.New("body does not match its checksum")
	// ErrNoUpload means that the upload was completed or aborted, has expired, or
	// can no longer be completed because it conflicted with another write.
	ErrNoUpload = errors.New("no such upload")
	// ErrInvalidPart means that a part to be joined is missing or was replaced.
	ErrInvalidPart = errors.New("part is not as it was uploaded")
	// ErrNoBucket means that the bucket itself does not exist.
	ErrNoBucket = errors.New("no such bucket")
	// ErrDenied means that the store refused the credentials or the action.
	ErrDenied = errors.New("access denied")
	// ErrUnavailable means that the store is unreachable, overloaded or failed
	// part-way. The same call may succeed later.
	ErrUnavailable = errors.New("store unavailable")
	// ErrFull means that the store has no space or quota left.
	ErrFull = errors.New("store is full")
	// ErrReadOnly means that a write was refused before it reached the store.
	ErrReadOnly = errors.New("store is read-only")
)
