package grpcapi

import (
	"context"
	"errors"
	"strings"
	"syscall"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/localog"
	"github.com/tiercel/tiercel/localog/batch"
	"github.com/tiercel/tiercel/metadata"
	"github.com/tiercel/tiercel/store"
)

var codesByKind = map[errkind.Kind]codes.Code{
	errkind.Invalid:      codes.InvalidArgument,
	errkind.NotFound:     codes.NotFound,
	errkind.Exists:       codes.AlreadyExists,
	errkind.OutOfRange:   codes.OutOfRange,
	errkind.Denied:       codes.PermissionDenied,
	errkind.DataLoss:     codes.DataLoss,
	errkind.Unavailable:  codes.Unavailable,
	errkind.Exhausted:    codes.ResourceExhausted,
	errkind.Precondition: codes.FailedPrecondition,
	errkind.Internal:     codes.Internal,
}

// codesByCause is searched in order, since an error may have several causes. No error from the store maps
// to NotFound, because only the code that asked for an object knows what its absence means.
var codesByCause = []struct {
	code   codes.Code
	causes []error
}{
	{codes.InvalidArgument, []error{localog.ErrInvalidBatch, localog.ErrTooLarge, localog.ErrInvalidArgument, config.ErrInvalid}},
	{codes.DataLoss, []error{localog.ErrCorrupt, batch.ErrCorrupt}},
	{codes.Unavailable, []error{localog.ErrOffline, localog.ErrClosed, metadata.ErrDamaged}},
	{codes.ResourceExhausted, []error{localog.ErrDiskFull, store.ErrFull, syscall.ENOSPC, syscall.EDQUOT, syscall.EMFILE, syscall.ENFILE}},
	{codes.OutOfRange, []error{localog.ErrOutOfRange}},
	{codes.FailedPrecondition, []error{localog.ErrOffsetMismatch, store.ErrReadOnly}},
	{codes.Unavailable, []error{store.ErrUnavailable, store.ErrDenied, store.ErrNoBucket, store.ErrChecksum}},
	{codes.Canceled, []error{context.Canceled}},
	{codes.DeadlineExceeded, []error{context.DeadlineExceeded}},
}

// statusOf is the one place where errors get their codes.
func statusOf(err error) *status.Status {
	if err == nil {
		return nil
	}
	return status.New(codeOf(err), errorText(err))
}

func codeOf(err error) codes.Code {
	if code, ok := codesByKind[errkind.KindOf(err)]; ok {
		return code
	}
	for _, row := range codesByCause {
		for _, cause := range row.causes {
			if errors.Is(err, cause) {
				return row.code
			}
		}
	}
	if given, ok := status.FromError(err); ok {
		return given.Code()
	}
	return codes.Internal
}

// errorText returns an error as one line of valid UTF-8, as a protobuf string requires, or "" for nil.
func errorText(err error) string {
	if err == nil {
		return ""
	}
	return strings.ReplaceAll(strings.ToValidUTF8(status.Convert(err).Message(), "\ufffd"), "\n", "; ")
}
