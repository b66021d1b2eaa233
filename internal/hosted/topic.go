package hosted

import (
	"cmp"
	"context"
	"errors"
	"time"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
)

// Topic is what the hosted logs of one topic have in common.
type Topic struct {
	// ID is the same on every sidecar, until the topic's last log is deleted. A
	// log's Partition.TopicID differs from it if that partition was created again.
	ID ids.ID
	// Partitions is one more than the highest partition that has had a log.
	Partitions int64
	// Settings are the topic's altered settings on this sidecar.
	Settings map[string]string
}

// Topic reads a hosted topic from the bucket. It fails with errkind.NotFound if there is none.
func (ls *Logs) Topic(ctx context.Context, name string) (Topic, error) {
	t, err := ls.catalog.Topic(ctx, name)
	if err == nil && !t.Exists() {
		err = errkind.NotFound.Errorf("there is no hosted topic %s", name)
	}
	if err != nil {
		return Topic{}, err
	}
	return Topic{t.ID, t.Partitions, ls.Settings.Overrides(name)}, nil
}

// knownTopic lets partitions that are created at the same time share a new id,
// and one write of the topic's record.
type knownTopic struct {
	logstate.Topic
	// wanted is the partition count that the logs being created need.
	wanted int64
}

// These stand in for partition numbers, to name the locks of a whole topic.
const (
	// topicLock is taken before a log's lock, to create, grow, adopt or delete a topic.
	topicLock = -1
	// recordLock is taken after a log's lock, to write the topic's record.
	recordLock = -2
	// scanLock is taken last, to read all states of a topic that has no record.
	scanLock = -3
)

// remember merges t with what is known of its topic, and returns the result.
func (ls *Logs) remember(name string, t logstate.Topic, wanted int64) knownTopic {
	ls.mu.Lock()
	defer ls.mu.Unlock()
	known, ok := ls.topics[name]
	if newer := !ok || t.Number > known.Number; newer && t.ID == known.ID {
		known.Topic = t
	} else if newer {
		known = knownTopic{Topic: t}
	}
	known.wanted = max(known.wanted, wanted)
	ls.topics[name] = known
	return known
}

// topicFor returns the topic that a log belongs to. A new one is not yet stored.
func (ls *Logs) topicFor(ctx context.Context, p ids.Partition) (logstate.Topic, error) {
	t, err := ls.catalog.ReadTopic(ctx, p.Topic)
	if err != nil {
		return t, err
	} else if t.Exists() {
		return ls.remember(p.Topic, t, 0).Topic, nil
	}
	// Partitions that are created at the same time share one scan, and one new id.
	unlock, err := ls.lock(ctx, ids.Partition{Topic: p.Topic, Number: scanLock})
	if err != nil {
		return t, err
	}
	defer unlock()
	ls.mu.RLock()
	known, ok := ls.topics[p.Topic]
	ls.mu.RUnlock()
	if ok && known.Number >= t.Number {
		return known.Topic, nil
	}
	if t, err = ls.catalog.TopicOfLogs(ctx, p.Topic, t.Number); err != nil {
		return t, err
	}
	t.ID = cmp.Or(t.ID, p.TopicID, ids.NewID())
	return ls.remember(p.Topic, t, 0).Topic, nil
}

// joinTopic makes the topic's record count a partition, and returns the topic's
// id. That is not t's if another sidecar has created the topic first.
func (ls *Logs) joinTopic(ctx context.Context, p ids.Partition, t logstate.Topic) (ids.ID, error) {
	if t.Counts(p.Number) {
		return t.ID, nil
	}
	wanted := int64(p.Number) + 1
	ls.remember(p.Topic, t, wanted)
	unlock, err := ls.lock(ctx, ids.Partition{Topic: p.Topic, Number: recordLock})
	if err != nil {
		return t.ID, err
	}
	defer unlock()
	for range writeAttempts {
		known := ls.remember(p.Topic, t, wanted)
		if known.Counts(p.Number) {
			return known.ID, nil
		}
		t = known.Topic
		t.Number, t.Partitions, t.Stored = t.Number+1, max(t.Partitions, known.wanted), true
		if err = ls.catalog.WriteTopic(ctx, p.Topic, t); err == nil {
			ls.remember(p.Topic, t, 0)
			return t.ID, nil
		} else if errors.Is(err, catalog.ErrConflict) {
			t, err = ls.topicFor(ctx, p)
		}
		if err != nil || t.Counts(p.Number) {
			return t.ID, err
		}
	}
	return t.ID, errkind.Unavailable.Errorf("other sidecars keep changing topic %s", p.Topic)
}

// learnIdentity makes a log's state agree with its topic's record, once. The state
// has no identity if an earlier release wrote it, or if the directory was put here
// by hand. It has an old one if the topic was deleted while the log was created.
func (l *Log) learnIdentity(ctx context.Context) error {
	if c := l.claim.Load(); c.Joined && !c.State.Identity.IsZero() || l.gone() {
		return nil
	}
	t, err := l.logs.topicFor(ctx, l.Partition)
	if err != nil {
		return err
	}
	id, err := l.logs.joinTopic(ctx, l.Partition, t)
	if err != nil {
		return err
	}
	return l.withLock(ctx, func(ctx context.Context) error {
		err := l.change(ctx, func(s logstate.State) logstate.State {
			s.Identity = id
			return s
		})
		if err != nil {
			return err
		}
		c := l.claim.Load().Claim
		c.Joined = true
		return l.saveClaim(c)
	})
}

// endTopicTimeout keeps a failing store from holding up a delete that has taken effect.
const endTopicTimeout = time.Minute

// endTopic marks a topic as deleted if its last log is, so that the next topic of
// that name gets another id. If id is not zero, only the topic with that id is meant.
func (ls *Logs) endTopic(ctx context.Context, name string, id ids.ID) error {
	if len(ls.logsOf(name)) > 0 {
		return nil
	}
	ctx, cancel := context.WithTimeout(ctx, endTopicTimeout)
	defer cancel()
	unlock, err := ls.lock(ctx, ids.Partition{Topic: name, Number: recordLock})
	if err != nil {
		return err
	}
	defer unlock()
	t, err := ls.catalog.ReadTopic(ctx, name)
	if err != nil || !t.Exists() || !id.IsZero() && id != t.ID {
		return err
	}
	if hasLogs, err := ls.catalog.HasLogs(ctx, name); err != nil || hasLogs {
		return err
	}
	t.Number, t.Deleted = t.Number+1, true
	// After a conflict, another sidecar has either ended the topic or is adding to it.
	if err := ls.catalog.WriteTopic(ctx, name, t); !errors.Is(err, catalog.ErrConflict) {
		return err
	}
	return nil
}
