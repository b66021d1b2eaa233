package repair

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/tiercel/tiercel/internal/cluster"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
)

// Snapshot returns the store's snapshot of its Kafka cluster, or nil.
func (s *Store) Snapshot(ctx context.Context) (snapshot *cluster.Snapshot, err error) {
	err = s.withCatalog(func(known *catalog.Catalog) error {
		stored := cluster.NewStored(known, nil)
		defer stored.Close()
		snapshot, err = stored.Read(ctx)
		return err
	})
	return snapshot, err
}

// askCluster returns nil unless cluster.bootstrap.servers is set.
func (s *Store) askCluster(ctx context.Context, before *cluster.Snapshot) (*cluster.Snapshot, error) {
	if len(s.cluster.BootstrapServers) == 0 {
		return nil, nil
	}
	client, err := cluster.Dial(s.cluster.BootstrapServers, s.cluster.ClientConfig)
	if err != nil {
		return nil, err
	}
	defer client.Close()
	return client.Look(ctx, before)
}

// newerSnapshot returns one that is newer than every listing so far, if one can be had. Without the
// cluster, it waits as long as a sidecar takes to record a change.
func (s *Store) newerSnapshot(ctx context.Context, before *cluster.Snapshot) (*cluster.Snapshot, error) {
	if now, _ := s.askCluster(ctx, before); now != nil {
		return now, nil
	}
	const longest = 5 * time.Minute
	began, interval := time.Now(), min(time.Duration(before.IntervalMs)*time.Millisecond, longest)
	for {
		now, err := s.Snapshot(ctx)
		if err != nil || now == nil || now.TakenMs > began.UnixMilli() || time.Since(began) >= 2*interval {
			return cmp.Or(now, before), err
		}
		select {
		case <-time.After(interval / 4):
		case <-ctx.Done():
			return nil, ctx.Err()
		}
	}
}

// checkCluster reports the offsets at either end of a partition that Kafka believes to be
// tiered, and that the store lacks. snapshot was read before the segments were listed.
func (v *verifier) checkCluster(ctx context.Context, snapshot *cluster.Snapshot) {
	type lack struct {
		ids.Partition
		span
	}
	var lacks []lack
	mayBeDeleted := false
	for _, t := range snapshot.AllTopics() {
		for number, known := range t.Partitions {
			p, believed := t.Place(number), span{known.Start, known.StoredEnd()}
			if !t.Live() || !t.Tiered || !v.covers(p) {
				continue
			}
			stored, ok := v.ranges[p]
			if !ok && v.partitions[p] {
				continue // Its offsets could not be followed, which has a finding of its own.
			} else if !ok {
				stored = span{believed.until, believed.until}
			}
			head, tail := believed.within(span{0, stored.from}), believed.within(span{stored.until, believed.until})
			lacks, mayBeDeleted = append(lacks, lack{p, head}, lack{p, tail}), mayBeDeleted || !head.empty()
		}
	}
	if mayBeDeleted {
		var err error
		if snapshot, err = v.newerSnapshot(ctx, snapshot); err != nil {
			v.note(ctx, problem{cluster.Prefix, err})
			return
		}
	}
	for _, l := range lacks {
		l.from = max(l.from, snapshot.Start(l.Partition))
		if !l.empty() && snapshot.Topic(l.Topic, l.TopicID).Live() {
			v.note(ctx, problem{l.Prefix(), errkind.DataLoss.Errorf(
				"Kafka believes that offsets %d to %d of %s are tiered, and no segment under %s holds them",
				l.from, l.until-1, l.Partition, l.Prefix())})
		}
	}
}

func (v *verifier) covers(p ids.Partition) bool {
	return v.Topic == "" || v.Topic == p.Topic && (v.Partition == nil || *v.Partition == p.Number)
}

// deletedNote says what a restore of one partition has brought back that Kafka had deleted.
func (s *Store) deletedNote(ctx context.Context, p ids.Partition, start int64) string {
	switch snapshot, err := s.Snapshot(ctx); {
	case err != nil:
		return fmt.Sprintf("whether Kafka had deleted any of these records is not known: %v", err)
	case snapshot.Topic(p.Topic, p.TopicID).Orphaned():
		return "Kafka had deleted this topic"
	case snapshot.Start(p) > start:
		return fmt.Sprintf("Kafka had deleted the offsets before %d; --from-offset leaves them out", snapshot.Start(p))
	}
	return ""
}
