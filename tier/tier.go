package tier

import (
	"cmp"
	"context"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"time"

	"golang.org/x/sync/semaphore"
	"google.golang.org/grpc"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const defaultInterval = 30 * time.Second

// Options are the arguments of [New]. The zero value works, and deletes no record.
type Options struct {
	// Retention is what the log starts with. Give every replica the same.
	Retention Retention
	// SharedDisk makes the sidecar read segments from the log's directory, which
	// must be under its segment.roots. Otherwise they are sent over gRPC, which
	// takes more processor time.
	SharedDisk bool
	// BrokerID is recorded in the segments that this replica copies.
	BrokerID int32
	// Interval is the longest time between background passes. Zero means 30 seconds.
	// If it is negative, passes run only when [Log.Maintain] is called.
	Interval time.Duration
	// Logger receives the failures of background passes. Nil means [slog.Default].
	Logger *slog.Logger
}

// Log is one replica of a partition, across both tiers.
type Log struct {
	local     *localog.Log
	sidecar   pb.SegmentServiceClient
	partition localog.Partition
	topicID   string
	options   Options
	places    placeCache

	passLock   *semaphore.Weighted
	kicks      chan struct{}
	open       context.Context // ends at Close
	stop       context.CancelFunc
	background sync.WaitGroup

	mu        sync.Mutex // guards what follows, and is never held across I/O
	retention Retention
	term      *term // nil unless this replica leads
	// followed is the leader epoch that the last Follow brought this log in line with, or nil.
	followed *int32
	err      error // of the last pass
}

// New joins a local log to the sidecar behind conn. The log needs a topic id, and a
// directory named <topic>-<partition>. New does not wait for the sidecar. The
// replica copies nothing until [Log.Lead] is called.
func New(local *localog.Log, conn grpc.ClientConnInterface, opts Options) (*Log, error) {
	if local.Partition() == (localog.Partition{}) {
		return nil, fmt.Errorf("%w: %s is not named <topic>-<partition>", localog.ErrInvalidArgument, local.Dir())
	}
	id := localog.TopicID(local.TopicID())
	if id == (localog.TopicID{}) {
		return nil, fmt.Errorf("%w: %s has no topic id: open it with localog.OpenWithID",
			localog.ErrInvalidArgument, local.Dir())
	}
	if err := opts.Retention.validate(); err != nil {
		return nil, err
	}
	if err := markTiered(local.Dir()); err != nil {
		return nil, err
	}
	opts.Interval = cmp.Or(opts.Interval, defaultInterval)
	opts.Logger = cmp.Or(opts.Logger, slog.Default()).With("partition", local.Partition().String())
	l := &Log{
		local: local, sidecar: pb.NewSegmentServiceClient(conn), partition: local.Partition(), topicID: id.String(),
		options: opts, retention: opts.Retention, passLock: semaphore.NewWeighted(1), kicks: make(chan struct{}, 1),
	}
	l.open, l.stop = context.WithCancel(context.Background())
	if opts.Interval > 0 {
		l.background.Go(l.run)
	}
	return l, nil
}

// Close cancels any pass, and waits for it. The local log and the connection stay open.
func (l *Log) Close() {
	l.stop()
	l.background.Wait()
	_ = l.passLock.Acquire(context.Background(), 1) // This fails only when the context ends.
	l.passLock.Release(1)
}

// Status is what a broker should monitor.
type Status struct {
	// BacklogBytes is the size of the segments that wait for the bucket. On a leader those are the committed ones that
	// it has yet to copy. On a follower they are the ones that local retention would have released.
	BacklogBytes int64
	// Err is why the last pass failed, or nil.
	Err error
}

// Status makes no call to the sidecar.
func (l *Log) Status() Status {
	l.mu.Lock()
	status, t := Status{Err: l.err}, l.term
	l.mu.Unlock()
	s := l.snapshot()
	waiting := l.currentRetention().dueForRelease(s)
	if t != nil {
		waiting = t.uncopied(s)
	}
	for _, segment := range waiting {
		status.BacklogBytes += segment.Size
	}
	return status
}

func (l *Log) segmentID(id string) *pb.RemoteLogSegmentId {
	return &pb.RemoteLogSegmentId{Topic: l.partition.Topic, TopicId: l.topicID, Partition: l.partition.Index, Id: id}
}

// markTiered tells localog that the log may start before its first local segment. Otherwise the loss of
// its checkpoint would move the start offset there, and a leader would then delete all that is in the bucket.
func markTiered(dir string) error {
	path := filepath.Join(dir, kafkafile.Tiered)
	if _, err := os.Stat(path); err == nil {
		return nil
	}
	return durable.WriteFile(path, nil)
}
