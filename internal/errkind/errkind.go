// Package errkind gives errors a kind, from which the server picks a status code.
package errkind

import (
	"errors"
	"fmt"
	"log/slog"
	"runtime/debug"
)

// Kind says what a caller can do about an error.
type Kind string

// The kinds, named after gRPC's status codes.
const (
	Invalid      Kind = "invalid argument"
	NotFound     Kind = "not found"
	Exists       Kind = "already exists"
	OutOfRange   Kind = "out of range"
	Denied       Kind = "permission denied"
	DataLoss     Kind = "data loss"
	Unavailable  Kind = "unavailable"
	Exhausted    Kind = "resource exhausted"
	Precondition Kind = "failed precondition"
	Internal     Kind = "internal error"
)

// Errorf is fmt.Errorf for an error of this kind. It hides the kind of any
// error that it wraps.
func (k Kind) Errorf(format string, args ...any) error {
	return &kinded{kind: k, error: fmt.Errorf(format, args...)}
}

// Has reports whether err is of this kind.
func (k Kind) Has(err error) bool { return KindOf(err) == k }

// KindOf returns the outermost kind in err, or "" if it has none.
func KindOf(err error) Kind {
	if k, ok := errors.AsType[*kinded](err); ok {
		return k.kind
	}
	return ""
}

type kinded struct {
	error
	kind Kind
}

func (e *kinded) Unwrap() error { return e.error }

// Catch runs work and turns a panic into an error, so that one partition's
// worker cannot take down the others.
func Catch(work func() error) (err error) {
	defer func() {
		if cause := recover(); cause != nil {
			slog.Error("panic", "cause", cause, "stack", string(debug.Stack()))
			err = Internal.Errorf("panic: %v", cause)
		}
	}()
	return work()
}
