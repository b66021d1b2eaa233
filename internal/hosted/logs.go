// Package hosted runs the logs that a sidecar owns. It creates them, copies their
// sealed segments to the remote tier, and applies retention to both tiers. Package
// logstate makes the decisions; this package does the I/O, in the right order.
//
// A log's state in the bucket is written before anything is deleted, and after
// each segment is copied. A copy of it in the log's directory, the claim, lets
// appends go on while the store is down. Background work is a pass for each log
// that can be repeated after any failure or crash.
//
// Everything is safe for concurrent use. Each partition name has a lock, which is
// held while its state or claim changes, and never during the copy of a segment.
package hosted

import (
	"cmp"
	"context"
	"errors"
	"log/slog"
	"maps"
	"slices"
	"sync"
	"sync/atomic"
	"time"

	"github.com/tiercel/tiercel/internal/background"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/producers"
	"github.com/tiercel/tiercel/internal/remote"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/internal/vfs"
	"github.com/tiercel/tiercel/localog"
)

// Options are the arguments of Open.
type Options struct {
	Settings *config.Live
	Tier     *remote.Tier
	// SidecarID lasts as long as the altered settings do.
	SidecarID string
	Log       *slog.Logger
	// Groups may be nil.
	Groups GroupOffsets
}

// Logs is the set of hosted logs.
type Logs struct {
	Options
	manager *localog.Manager
	// catalog reads and writes the states of logs and the records of topics.
	catalog   *catalog.Catalog
	work      *background.Group
	slots     slots
	census    producers.Census
	deletions deletions

	// journal is the id of this sidecar's own journal.
	journal ids.ID
	tails   tail.Options
	// shippers is replaced, never changed, and only under mu.
	shippers      atomic.Pointer[[]*shipper]
	pieceBytes    int64
	groupsChecked atomic.Bool
	scanning      *background.Pass
	scan          stateScan

	// The model test replaces these four, to choose the order of steps and to fail them.
	disk   disk
	files  vfs.FS
	remote remoteSegments
	lock   func(context.Context, ids.Partition) (unlock func(), _ error)

	mu     sync.RWMutex
	byName map[ids.Partition]*Log
	topics map[string]knownTopic
}

func newLogs(options Options, tails tail.Options) *Logs {
	ls := &Logs{
		Options: options, work: background.NewGroup(), slots: newSlots(options.Settings.Config().CopyThreads),
		byName: map[ids.Partition]*Log{}, topics: map[string]knownTopic{},
		journal: journalID(options.SidecarID), pieceBytes: pieceBytes, tails: tails.WithDefaults(),
	}
	ls.scanning = ls.newPass("checking the logs' states", ls.scanStates)
	return ls
}

// journalID is the id of the journal of the sidecar with that name.
func journalID(sidecar string) ids.ID {
	if id, err := ids.ParseID(sidecar); err == nil {
		return id
	}
	return ids.HashID([]byte(sidecar))
}

// Open recovers the logs in log.dirs. It makes no request to the store.
func Open(options Options) (_ *Logs, err error) {
	up, settings := options.Tier.Uploader(), options.Settings.Config()
	ls := newLogs(options, tail.Options{
		Bucket: up.Bucket, Keyring: up.Keyring, Encrypt: up.Keyring != nil, Compress: up.Compression == segment.CompressionZstd,
	})
	if err := ls.openDeletions(); err != nil {
		return nil, err
	}
	ls.manager, err = localog.OpenManager(settings.LogDirs, localog.Options{
		ConfigFor:    func(p localog.Partition) localog.Config { return ls.localConfig(p.Topic) },
		MaxOpenFiles: settings.MaxOpenFiles,
		Logger:       options.Log,
		OnSealed: func(local *localog.Log) {
			if l := ls.find(nameOf(local.Partition())); l != nil {
				l.tiering.Kick()
			}
		},
	})
	if err != nil {
		return nil, err
	}
	dirs := logDirs{ls.manager, options.Log}
	ls.catalog, ls.disk, ls.files = options.Tier.Catalog, dirs, durable.Disk
	ls.remote = tier{options.Tier, options.Tier.Catalog, settings.BrokerID, options.Log, dirs.roomiest}
	ls.lock = new(background.Locks[ids.Partition]).Lock
	ls.recoverLogs()
	options.Settings.OnChange(ls.applySettings)
	if ls.Groups != nil {
		ls.Groups.OnChange(ls.groupsChanged)
	}
	return ls, nil
}

func (ls *Logs) recoverLogs() {
	for _, p := range ls.disk.Partitions() {
		if local, err := ls.disk.open(p); err == nil {
			l := ls.newLog(local)
			if err := l.catchUpWithClaim(); err != nil {
				l.claim.Store(&claim{damage: err})
			}
			ls.add(l)
			if state := l.state(); state != nil && !state.Journal.IsZero() {
				ls.shipper(state.Journal)
			}
		}
	}
}

// ErrNotShipped is how Close says that the disk must not be wiped yet.
var ErrNotShipped = errors.New("some records are on this disk only, until the sidecar is started again")

// Close ends the background work, ships the tails for up to shutdown.timeout.ms, and syncs and closes every log.
func (ls *Logs) Close() error {
	ls.work.Stop()
	ctx, cancel := context.WithTimeout(context.Background(), max(ls.Settings.Config().ShutdownTimeout, time.Second))
	defer cancel()
	var unshipped error
	if !ls.catalog.ReadOnly() {
		if err := ls.shipAll(ctx); err != nil {
			ls.Log.Error(ErrNotShipped.Error(), "error", err)
			unshipped = ErrNotShipped
		}
	}
	return cmp.Or(ls.manager.Close(), unshipped)
}

// Kick starts a background pass of every log.
func (ls *Logs) Kick() {
	if len(ls.deletions.all()) > 0 && !ls.catalog.ReadOnly() {
		ls.deletions.pass.Kick()
	}
	ls.checkGroups()
	if shippers := ls.allShippers(); len(shippers) > 0 && !ls.catalog.ReadOnly() {
		for _, s := range shippers {
			s.refreshing.Kick()
		}
		ls.scanning.Kick()
	}
	for _, l := range ls.All() {
		l.watching.Kick()
		l.tiering.Kick()
	}
}

// Dirs describes the log directories, offline logs included.
func (ls *Logs) Dirs() []localog.DirInfo { return ls.manager.Describe() }

// Stats returns the counters of all logs together.
func (ls *Logs) Stats() localog.Stats { return ls.manager.Stats() }

// Producers returns how many idempotent producers are remembered, each counted once for each of its logs.
func (ls *Logs) Producers() int64 { return ls.census.Count() }

// Segments lists a log's local segments, if it is open.
func (ls *Logs) Segments(p localog.Partition) []localog.SegmentInfo {
	if local, err := ls.manager.Log(p); err == nil {
		return local.Segments()
	}
	return nil
}

// All returns every open log, whether or not this sidecar still owns it.
func (ls *Logs) All() []*Log {
	ls.mu.RLock()
	defer ls.mu.RUnlock()
	return slices.Collect(maps.Values(ls.byName))
}

// Hosted returns the log that p names, whose topic id may be zero, or nil if
// this sidecar is not its owner.
func (ls *Logs) Hosted(p ids.Partition) (*Log, error) {
	l, err := ls.open(p)
	if l == nil || !l.isNamed(p) {
		return nil, err
	}
	if c := l.claim.Load(); !c.Owning() {
		return nil, c.damage
	}
	if l.removed() {
		return nil, errkind.Unavailable.Errorf("%s is being deleted or replaced: if that has failed, repeat it", p)
	}
	return l, cmp.Or(ls.checkNotDeleting(p.Topic), l.local.Err())
}

// open returns nil if there is no local log of that name, and fails if there is
// one that could not be opened.
func (ls *Logs) open(p ids.Partition) (*Log, error) {
	if l := ls.find(p.Name()); l != nil {
		return l, nil
	}
	if _, err := ls.disk.open(localName(p)); !errors.Is(err, localog.ErrNotFound) {
		return nil, err
	}
	return nil, nil
}

// owned is Hosted for a caller that wants to change the log.
func (ls *Logs) owned(ctx context.Context, p ids.Partition) (*Log, error) {
	if err := ls.catalog.Writable(); err != nil {
		return nil, err
	}
	if l, err := ls.Hosted(p); l != nil || err != nil {
		return l, err
	}
	if _, err := ls.remote.View(ctx, p, false); err != nil {
		return nil, err
	}
	return nil, errkind.Precondition.Errorf("%s is not hosted by this sidecar", p)
}

func (ls *Logs) find(name ids.Partition) *Log {
	ls.mu.RLock()
	defer ls.mu.RUnlock()
	return ls.byName[name]
}

func (ls *Logs) add(l *Log) {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	ls.byName[l.Partition.Name()] = l
}

// remove deletes a local log. The caller holds the name's lock.
func (ls *Logs) remove(name ids.Partition) error {
	if l := ls.find(name); l != nil {
		l.stop()
		if l.producers != nil {
			defer l.producers.Unload()
		}
	}
	if err := ls.disk.Delete(localName(name)); err != nil {
		return err
	}
	ls.mu.Lock()
	defer ls.mu.Unlock()
	delete(ls.byName, name)
	delete(ls.topics, name.Topic)
	return nil
}

func nameOf(p localog.Partition) ids.Partition {
	return ids.Partition{Topic: p.Topic, Number: p.Index}
}

func localName(p ids.Partition) localog.Partition {
	return localog.Partition{Topic: p.Topic, Index: p.Number}
}
