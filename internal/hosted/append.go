package hosted

import (
	"context"
	"errors"
	"syscall"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/localog"
)

// Append appends to the log that p names, and creates it if there is none.
func (ls *Logs) Append(ctx context.Context, p ids.Partition, batches []byte, options localog.AppendOptions) (localog.Appended, error) {
	if err := ls.Tier.Catalog.Writable(); err != nil {
		return localog.Appended{}, err
	}
	if l := ls.find(p.Name()); l != nil {
		l.awaitFirstLook(ctx)
	}
	l, err := ls.Hosted(p)
	if err == nil && l == nil {
		var appended localog.Appended
		if l, appended, err = ls.create(ctx, p, batches, options); l == nil {
			return appended, err
		}
	}
	if err != nil {
		return localog.Appended{}, err
	}
	return l.append(batches, options)
}

// reserveBytes, or a 50th of a smaller disk, is kept from appends. Tiering needs
// a little room, and must go on, since it is what frees the disk.
const reserveBytes = 512 << 20

func (l *Log) append(batches []byte, options localog.AppendOptions) (localog.Appended, error) {
	var disk syscall.Statfs_t
	if syscall.Statfs(l.Local.Dir(), &disk) == nil && disk.Blocks > 0 {
		block := int64(disk.Bsize) //nolint:unconvert // Its type differs between systems.
		free, reserve := int64(disk.Bavail)*block, min(reserveBytes, int64(disk.Blocks)*block/50)
		if free-int64(len(batches)) < reserve {
			return localog.Appended{}, errkind.Exhausted.Errorf("the disk of %q is full: it has %d bytes free, and %d are kept for tiering", l.Local.Dir(), free, reserve)
		}
	}
	return l.Local.Append(batches, options)
}

func (l *Log) awaitFirstLook(ctx context.Context) {
	if left := firstLookPatience - time.Since(l.logs.opened); left > 0 {
		select {
		case <-l.looked:
		case <-time.After(left):
		case <-ctx.Done():
		}
	}
}

// Roll seals the active segment of a hosted log.
func (ls *Logs) Roll(ctx context.Context, p ids.Partition) (int64, error) {
	l, err := ls.owned(ctx, p)
	if err != nil {
		return 0, err
	}
	return l.Local.Roll()
}

// create makes the first append before it writes the state, so that a refused
// one leaves nothing in the bucket. If the log exists by now, it returns that
// instead, and has not appended.
func (ls *Logs) create(ctx context.Context, p ids.Partition, batches []byte, options localog.AppendOptions) (existing *Log, appended localog.Appended, err error) {
	release, err := ls.locks.Lock(ctx, p.Name())
	if err != nil {
		return nil, appended, err
	}
	defer release()
	if l, err := ls.settled(ctx, p.Name()); l != nil || err != nil {
		if err == nil {
			err = l.checkAppendable(p)
		}
		return l, appended, err
	}
	before, _, err := ls.Tier.Catalog.Survey(ctx, p.Name())
	if err != nil {
		return nil, appended, err
	}
	if before.Live() {
		return nil, appended, errkind.Precondition.Errorf("%s is hosted by sidecar %.40q, or by a disk that this one no longer has; `tiercel adopt` takes it over, and gives up its records that were never tiered", p, before.Owner)
	}
	if p.TopicID, err = ls.topicIDFor(ctx, p, before); err != nil {
		return nil, appended, err
	}
	l, err := ls.createLocal(p, localog.Origin{TopicID: p.TopicID})
	if err != nil {
		return nil, appended, err
	}
	if appended, err = l.append(batches, options); err != nil {
		return nil, appended, errors.Join(err, ls.remove(p.Name()))
	}
	if err = l.settleWrite(ctx, l.writeFirst(ctx, before)); err != nil && !l.removed() {
		// The state may be there, so the log stays, but without the failed append.
		err = errors.Join(err, l.Local.Truncate(0))
		if l.claim.Load().Lost {
			err = errors.Join(errkind.Precondition.Errorf("another sidecar has just created %s", p), ls.remove(p.Name()))
		}
	}
	l.tiering.Kick()
	return nil, appended, err
}

// settleWrite finds out whose state it was that a write conflicted with.
func (l *Log) settleWrite(ctx context.Context, err error) error {
	if !errors.Is(err, catalog.ErrConflict) {
		return err
	}
	if err := l.agree(ctx); err != nil {
		return err
	}
	if l.removed() || l.claim.Load().Lost {
		return errkind.Precondition.Errorf("another sidecar has just become the owner of %s", l.Partition)
	}
	return nil
}

// settled returns the local log of a name, if there still is one once an
// unfinished creation has been resolved. It needs the name's turn.
func (ls *Logs) settled(ctx context.Context, name ids.Partition) (*Log, error) {
	l, err := ls.open(name)
	if l != nil && l.claim.Load().State == nil {
		if err = l.agree(ctx); err != nil {
			return nil, err
		}
	}
	return ls.find(name), err
}

func (l *Log) checkAppendable(p ids.Partition) error {
	if l.claim.Load().Lost {
		return l.lost()
	}
	if !p.TopicID.IsZero() && p.TopicID != l.Partition.TopicID {
		return errkind.Precondition.Errorf("topic_id is %s, but %s has id %s", p.TopicID, p, l.Partition.TopicID)
	}
	return nil
}

func (ls *Logs) createLocal(name ids.Partition, origin localog.Origin) (*Log, error) {
	local, err := ls.manager.Create(localName(name), origin)
	if err != nil {
		return nil, err
	}
	l := ls.newLog(local)
	l.lookOnce()
	ls.add(l)
	l.applySettings() // in case they changed since the log took them
	return l, nil
}

// topicIDFor gives a new log the id of its topic's other partitions, unless a
// log of this name has had it.
func (ls *Logs) topicIDFor(ctx context.Context, p ids.Partition, before *catalog.LogState) (ids.ID, error) {
	if before.HasDeleted(p.TopicID) {
		return p.TopicID, errkind.Precondition.Errorf("%s with topic_id %s has been deleted", p, p.TopicID)
	} else if !p.TopicID.IsZero() {
		return p.TopicID, nil
	}
	ls.mu.RLock()
	id := ls.newTopics[p.Topic]
	ls.mu.RUnlock()
	if id.IsZero() {
		sibling, err := ls.Tier.Catalog.SiblingState(ctx, p.Topic)
		if err != nil {
			return id, err
		}
		if id = ids.NewID(); sibling != nil {
			id = sibling.TopicID
		}
		ls.mu.Lock()
		if ls.newTopics[p.Topic].IsZero() {
			ls.newTopics[p.Topic] = id
		}
		id = ls.newTopics[p.Topic]
		ls.mu.Unlock()
	}
	if before.HasDeleted(id) {
		return ids.NewID(), nil
	}
	return id, nil
}
