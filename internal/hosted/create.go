package hosted

import (
	"context"
	"errors"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/localog"
)

// create makes a log. It calls firstAppend before it writes to the bucket, so that
// a refused append leaves nothing there. If the log turns out to exist, create
// returns it instead, and has not called firstAppend.
func (ls *Logs) create(ctx context.Context, p ids.Partition, firstAppend func(*Log) error) (existing *Log, _ error) {
	unlock, err := ls.lock(ctx, p.Name())
	if err != nil {
		return nil, err
	}
	defer unlock()
	if l, err := ls.resolveExisting(ctx, p); l != nil || err != nil {
		return l, err
	}
	before, _, err := ls.remote.Survey(ctx, p.Name())
	if err != nil {
		return nil, err
	}
	if before.Live() {
		return nil, errkind.Precondition.Errorf("%s is hosted by sidecar %.40q, or by a disk that this one "+
			"no longer has; `tiercel adopt` takes it over, and gives up its records that the store lacks",
			p, before.Owner)
	}
	if before.HasDeleted(p.TopicID) {
		return nil, errkind.Precondition.Errorf("%s with topic_id %s has been deleted", p, p.TopicID)
	}
	topic, err := ls.topicFor(ctx, p)
	if err != nil {
		return nil, err
	}
	if p.TopicID.IsZero() && topic.CanUseID(before) {
		p.TopicID = topic.ID
	} else if p.TopicID.IsZero() {
		p.TopicID = ids.NewID()
	}
	l, err := ls.createLocal(p, localog.Origin{TopicID: p.TopicID})
	if err != nil {
		return nil, err
	}
	first := logstate.First(before, l.snapshot())
	if err = firstAppend(l); err == nil {
		first.Identity, err = ls.joinTopic(ctx, p, topic)
	}
	if err != nil {
		return nil, errors.Join(err, ls.remove(p.Name()))
	}
	defer l.tiering.Kick()
	return nil, l.finishCreate(ctx, first)
}

func (l *Log) finishCreate(ctx context.Context, first logstate.State) error {
	err := l.resolveConflict(ctx, l.write(ctx, first))
	if err == nil || l.removed() {
		return err
	}
	// The state may have been written, so the log stays, but without the failed append.
	err = errors.Join(err, l.local.Truncate(0))
	if l.claim.Load().Lost {
		err = errkind.Precondition.Errorf("another sidecar has just created %s", l.Partition)
		return errors.Join(err, l.logs.remove(l.Partition.Name()))
	}
	return err
}

// resolveExisting returns the local log of p's name, after it has settled any
// unfinished creation, or nil if there is none. It fails if the log cannot take
// an append. The caller holds the name's lock.
func (ls *Logs) resolveExisting(ctx context.Context, p ids.Partition) (*Log, error) {
	l, err := ls.open(p)
	if l != nil && l.state() == nil {
		err = l.reconcile(ctx)
	}
	switch l = ls.find(p.Name()); {
	case l == nil || err != nil:
		return nil, err
	case l.claim.Load().Lost:
		return nil, l.lostError()
	case !l.isNamed(p):
		return nil, wrongTopicID(p, l.Partition.TopicID)
	}
	return ls.Hosted(p)
}

func wrongTopicID(p ids.Partition, actual ids.ID) error {
	return errkind.Precondition.Errorf("topic_id is %s, but %s has id %s", p.TopicID, p, actual)
}

func (ls *Logs) createLocal(name ids.Partition, origin localog.Origin) (*Log, error) {
	local, err := ls.disk.create(localName(name), origin)
	if err != nil {
		return nil, err
	}
	l := ls.newLog(local)
	l.checkedOnce.Store(true)
	ls.add(l)
	l.applySettings() // in case they changed since the log took them
	return l, nil
}
