package hosted

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/localog"
)

const (
	// reserveBytes, or a 50th of a smaller disk, is kept from appends. Tiering needs
	// a little room, and must go on, since it is what frees the disk.
	reserveBytes = 512 << 20
	// A disk with more than roomyBytes free cannot fill within roomyFor, so it is not asked again that soon.
	roomyBytes, roomyFor = 4 << 30, 100 * time.Millisecond
	// outagePoll is how soon an append that waits for the store notices an outage.
	outagePoll = 100 * time.Millisecond
)

// Append appends to the log that p names, and creates it if there is none.
func (ls *Logs) Append(
	ctx context.Context, p ids.Partition, batches []byte, options localog.AppendOptions,
) (localog.Appended, error) {
	written, err := ls.BeginAppend(ctx, p, batches, options, false)
	if err == nil {
		_, err = written.Wait(ctx)
	}
	return written.Appended, err
}

// BeginAppend is Append up to the wait for the bucket, which no longer needs the batches. With remote, that
// wait happens whatever the topic's settings. Unless BeginAppend fails, the caller must call Wait.
func (ls *Logs) BeginAppend(
	ctx context.Context, p ids.Partition, batches []byte, options localog.AppendOptions, remote bool,
) (written Produced, err error) {
	write := func(l *Log) (err error) {
		if written.remote {
			l.tail.asked.Store(true)
		}
		written.log = l
		written.Appended, err = l.append(batches, options)
		return err
	}
	l, err := ls.writable(ctx, p)
	if err == nil {
		written.remote, err = ls.mustWait(ctx, p.Topic, options.Buffered, remote)
	}
	if err == nil && l == nil {
		l, err = ls.create(ctx, p, write)
	}
	if err == nil && l != nil {
		err = write(l)
	}
	// A caller that repeats an append takes a mismatch to mean that its first attempt has succeeded.
	if l != nil && errors.Is(err, localog.ErrOffsetMismatch) && (written.remote || waitsForBucket(l.settings())) {
		err = cmp.Or(l.awaitAllStored(ctx), err)
	}
	if err != nil {
		return Produced{}, err
	}
	written.synced = func() error { return nil }
	written.log.noteAppend(written.LastOffset+1, len(batches))
	return written, nil
}

// mustWait reports whether an append is answered only once the bucket has it, and fails if that cannot be.
func (ls *Logs) mustWait(ctx context.Context, topic string, buffered, asked bool) (bool, error) {
	if !asked && (buffered || !ls.Settings.Topic(topic).RemoteTailAck) {
		return false, nil
	}
	return true, ls.checkCanWait(ctx, topic)
}

// writable returns the log that takes p's appends, or nil if this sidecar does not own one.
func (ls *Logs) writable(ctx context.Context, p ids.Partition) (*Log, error) {
	if err := cmp.Or(ls.catalog.Writable(), ls.checkNotDeleting(p.Topic)); err != nil {
		return nil, err
	}
	if l := ls.find(p.Name()); l != nil && !l.checkedOnce.Load() {
		if err := l.awaitFirstCheck(ctx); err != nil {
			return nil, err
		}
	}
	return ls.Hosted(p)
}

func (l *Log) append(batches []byte, options localog.AppendOptions) (localog.Appended, error) {
	if err := l.checkRoom(len(batches)); err != nil {
		return localog.Appended{}, err
	}
	appended, err := l.local.Append(batches, options)
	if err = cmp.Or(err, l.checkNotRemoved()); err != nil {
		return localog.Appended{}, err
	}
	return appended, nil
}

func (l *Log) checkRoom(bytes int) error {
	if until := l.roomyUntil.Load(); until != nil && time.Now().Before(*until) {
		return nil
	}
	total, free, err := l.logs.files.Space(l.local.Dir())
	if err == nil && free > roomyBytes {
		l.roomyUntil.Store(new(time.Now().Add(roomyFor)))
	}
	if reserve := min(reserveBytes, total/50); err == nil && total > 0 && free-int64(bytes) < reserve {
		return errkind.Exhausted.Errorf(
			"the disk of %q is full: it has %d bytes free, and %d are kept for tiering", l.local.Dir(), free, reserve)
	}
	return nil
}

// awaitFirstCheck finds out whether the log was adopted while this sidecar was
// stopped. It asks the store itself rather than wait for the checks of other logs.
// If the store fails or is known to be down, the append goes on without an answer.
func (l *Log) awaitFirstCheck(ctx context.Context) error {
	if err := l.checkUnlessDown(ctx, l.reconcile); !l.checkedOnce.Load() && catalog.Unusable(err) {
		return err // Someone else has written a state, which may well be an adoption.
	}
	return ctx.Err()
}

// checkUnlessDown runs a check under the log's lock, and gives up once the store is known to be down.
func (l *Log) checkUnlessDown(caller context.Context, check func(context.Context) error) error {
	if l.logs.remote.down() {
		return nil
	}
	ctx, cancel := context.WithCancel(caller)
	defer cancel()
	var poll func()
	poll = func() {
		if ctx.Err() != nil || l.logs.remote.down() {
			cancel()
		} else {
			time.AfterFunc(outagePoll, poll)
		}
	}
	defer time.AfterFunc(outagePoll, poll).Stop()
	return l.logs.slots.firstChecks.run(ctx, func(ctx context.Context) error { return l.withLock(ctx, check) })
}

// Roll seals the active segment of a hosted log.
func (ls *Logs) Roll(ctx context.Context, p ids.Partition) (int64, error) {
	l, err := ls.owned(ctx, p)
	if err != nil {
		return 0, err
	}
	return l.local.Roll()
}
