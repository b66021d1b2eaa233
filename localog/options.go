package localog

import (
	"cmp"
	"fmt"
	"log/slog"
	"maps"
	"sync"
	"sync/atomic"

	"github.com/tiercel/tiercel/internal/vfs"
	"github.com/tiercel/tiercel/localog/internal/files"
)

// Options are the arguments of [Open], [Create] and [OpenManager]. The zero value works.
type Options struct {
	// Config is what each log starts with. The zero value means [DefaultConfig].
	Config Config
	// ConfigFor, if set, takes the place of Config for the logs of a [Manager].
	// It may be called concurrently.
	ConfigFor func(Partition) Config
	// MaxOpenFiles bounds the descriptors of all logs together, apart from up to
	// three locks for each directory given. Zero means a quarter of the
	// process's limit, and at most 4,096.
	MaxOpenFiles int
	// Logger receives messages about rolls, repairs and failures. Nil means [slog.Default].
	Logger *slog.Logger
	// OnSealed is called, in a goroutine of its own, when one or more of a log's
	// sealed segments have become synced, and again when they become committed.
	// Segments found at open may not be announced.
	OnSealed func(*Log)

	// Tests replace these.
	fs     vfs.FS
	limits limits
}

// limits are the sizes at which a log changes its behaviour.
type limits struct {
	narrowBytes     int64 // the largest segment with Kafka's indexes
	writebackBytes  int64 // bytes written before the kernel is told to start flushing them
	checkpointBytes int64 // bytes written before the recovery point moves
	recoveryBytes   int64 // bytes written before appends wait for the recovery point to move
}

var defaultLimits = limits{
	narrowBytes:     MaxKafkaSegmentBytes,
	writebackBytes:  2 << 20,
	checkpointBytes: 16 << 20,
	recoveryBytes:   63 << 20,
}

// Origin says how a new log begins.
type Origin struct {
	// TopicID goes into partition.metadata. If it is zero, that file is not written.
	// A log that will be tiered needs one: see [TopicID].
	TopicID [16]byte
	// FirstOffset is the offset of the first append.
	FirstOffset int64
	// StartOffset is the log start offset. If it is below FirstOffset, the records between are kept elsewhere.
	StartOffset int64
}

func (o Origin) validate() error {
	if o.StartOffset < 0 || o.StartOffset > o.FirstOffset {
		return fmt.Errorf("%w: start offset %d must be from 0 to the first offset, %d", ErrInvalidArgument, o.StartOffset, o.FirstOffset)
	}
	return nil
}

// Stats count what has happened since opening.
type Stats struct {
	Rolls        map[RollReason]int64
	OpenFiles    int64 // now
	Syncs        int64 // of files and directories
	BytesWritten int64 // to logs, indexes and checkpoints
	BytesScanned int64 // of logs, to recover them and to rebuild indexes
}

// env is what the logs of one manager share.
type env struct {
	defaults  Config
	configFor func(Partition) Config
	logger    *slog.Logger
	onSealed  func(*Log)
	limits    limits
	fs        vfs.FS
	pool      *files.Pool
	scanned   atomic.Int64

	mu    sync.Mutex
	rolls map[RollReason]int64
}

func newEnv(o Options) (*env, error) {
	o.Config = cmp.Or(o.Config, DefaultConfig())
	if err := o.Config.Validate(); err != nil {
		return nil, err
	}
	if o.MaxOpenFiles < 0 {
		return nil, fmt.Errorf("%w: MaxOpenFiles is %d, and must not be negative", ErrInvalidArgument, o.MaxOpenFiles)
	}
	o.MaxOpenFiles = cmp.Or(o.MaxOpenFiles, int(max(min(vfs.DescriptorLimit()/4, 4096), 1)))
	if o.fs == nil {
		o.fs = vfs.OS{}
	}
	return &env{
		defaults: o.Config, configFor: o.ConfigFor, onSealed: o.OnSealed,
		logger: cmp.Or(o.Logger, slog.Default()), limits: cmp.Or(o.limits, defaultLimits),
		fs: o.fs, pool: files.NewPool(o.fs, o.MaxOpenFiles), rolls: map[RollReason]int64{},
	}, nil
}

func (e *env) countRoll(reason RollReason) {
	e.mu.Lock()
	defer e.mu.Unlock()
	e.rolls[reason]++
}

func (e *env) stats() Stats {
	e.mu.Lock()
	defer e.mu.Unlock()
	return Stats{
		Rolls:        maps.Clone(e.rolls),
		OpenFiles:    int64(e.pool.Open()),
		Syncs:        e.pool.Syncs.Load(),
		BytesWritten: e.pool.BytesWritten.Load(),
		BytesScanned: e.scanned.Load(),
	}
}
