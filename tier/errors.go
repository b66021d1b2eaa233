package tier

import (
	"context"
	"errors"
	"fmt"

	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/localog"
)

// Errors are wrapped; match them with errors.Is. Those of [localog] apply to both
// tiers: [localog.ErrCorrupt], for one, also means a damaged remote segment.
var (
	// ErrUnavailable means that the sidecar or its store did not answer. Try again later.
	ErrUnavailable = errors.New("the remote tier is unavailable")
	// ErrMissing means that records of this log should be in the bucket, and are not.
	ErrMissing = errors.New("records are missing from the bucket")
	// ErrConflict means that the bucket or the leader has another history than this log can have. Two logs
	// share a topic id, or an epoch was used twice.
	ErrConflict = errors.New("histories conflict")
	// ErrLeaderChanged means that a replica does not lead, or not in the epoch in which it was followed.
	// Call [Log.Follow] with the present leader.
	ErrLeaderChanged = errors.New("the leader has changed")
)

// remoteError gives the failure of a call to the sidecar its sentinel.
func remoteError(ctx context.Context, err error) error {
	switch code := status.Code(err); {
	case err == nil:
		return nil
	case ctx.Err() != nil:
		return ctx.Err()
	case code == codes.Unavailable, code == codes.ResourceExhausted, code == codes.DeadlineExceeded:
		return fmt.Errorf("%w: %w", ErrUnavailable, err)
	case code == codes.DataLoss:
		return fmt.Errorf("%w: %w", localog.ErrCorrupt, err)
	case code == codes.NotFound:
		return fmt.Errorf("%w: %w", ErrMissing, err)
	}
	return err
}
