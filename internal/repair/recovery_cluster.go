package repair

import (
	"cmp"
	"context"
	"fmt"
	"time"

	"github.com/cenkalti/backoff/v5"

	"github.com/tiercel/tiercel/internal/cluster"
	"github.com/tiercel/tiercel/internal/ids"
)

// settleTimeout is how long brokers that have just started get to elect leaders and to replicate.
const settleTimeout = 45 * time.Second

// Prepare creates the topics, empty.
func (r *Recovery) Prepare(ctx context.Context, client *cluster.Client) (*RecoveryReport, error) {
	report := r.newReport()
	target, err := client.Target(ctx, r.topics)
	if err != nil {
		return report, err
	}
	var names []string
	for _, t := range r.topics {
		changes, err := target.Create(ctx, t)
		for _, change := range changes {
			report.Notes = append(report.Notes, Finding{t.Name, change})
		}
		if !report.fail(t.Name, err) {
			names, report.Partitions = append(names, t.Name), report.Partitions+len(t.Partitions)
		}
	}
	if report.Topics = len(names); len(names) == 0 {
		return report, nil
	}
	// Brokers may be stopped once they have made the partitions' directories.
	return report, settle(ctx, func() error { return target.CheckReplicas(ctx, names) })
}

func settle(ctx context.Context, check func() error) error {
	_, err := backoff.Retry(ctx, func() (any, error) { return nil, check() },
		backoff.WithBackOff(backoff.NewConstantBackOff(time.Second/2)), backoff.WithMaxElapsedTime(settleTimeout))
	return err
}

// Finish checks that the cluster has the records, and restores offsets and tiering. It deletes nothing,
// since it may be repeated at any time, or be given the wrong cluster.
func (r *Recovery) Finish(ctx context.Context, client *cluster.Client) (*RecoveryReport, error) {
	report := r.newReport()
	target, err := client.Target(ctx, r.topics)
	if err != nil {
		return report, err
	}
	// The brokers know how much step 2 has left out.
	r.FromTimeMs = nil
	var plans []plan
	for _, t := range r.topics {
		for number := range t.Partitions {
			p := t.Place(number)
			if planned, err := r.plan(ctx, p); !report.fail(p.String(), err) {
				planned.Partition = p
				plans = append(plans, planned)
			}
		}
	}
	var starts map[ids.Partition]int64
	err = settle(ctx, func() (err error) {
		starts, err = checkRestored(ctx, target, r.topics, plans)
		return err
	})
	if err != nil {
		return report, err
	}
	ranges := map[ids.Partition]span{}
	for _, planned := range plans {
		p := planned.Partition
		planned.wanted.from = min(starts[p.Name()], planned.wanted.until)
		ranges[p], report.Bytes = planned.wanted, report.Bytes+planned.bytes()
		r.noteLosses(report, p, r.snapshot.Topic(p.Topic, p.TopicID).Partitions[p.Number], planned)
	}
	report.Partitions = len(ranges)
	for _, group := range r.snapshot.Groups {
		if offsets := report.lower(group, ranges); len(offsets) > 0 {
			err := settle(ctx, func() error { return target.Commit(ctx, group.Name, offsets) })
			if !report.fail("group "+group.Name, err) {
				report.Groups++
			}
		}
	}
	for _, t := range r.topics {
		if err := target.Tier(ctx, t); err != nil {
			report.Notes = append(report.Notes, Finding{t.Name, fmt.Sprintf("it is not tiered again: %v", err)})
		}
	}
	report.Topics = len(r.topics)
	return report, ctx.Err()
}

// checkRestored returns the offset at which each partition starts.
func checkRestored(
	ctx context.Context, target *cluster.Target, topics []cluster.Topic, plans []plan,
) (map[ids.Partition]int64, error) {
	var names []string
	for _, t := range topics {
		names = append(names, t.Name)
	}
	starts, startsErr := target.Starts(ctx, names...)
	ends, err := target.Ends(ctx, names...)
	if err := cmp.Or(err, startsErr); err != nil {
		return nil, err
	}
	var wrong []ids.Partition
	for _, planned := range plans {
		if name := planned.Partition.Name(); ends[name] < planned.wanted.until || starts[name] < planned.wanted.from {
			wrong = append(wrong, name)
		}
	}
	if len(wrong) > 0 {
		return nil, fmt.Errorf("%d partitions lack their records or have others, such as %s: "+
			"stop all brokers, and restore with --to on each", len(wrong), wrong[0])
	}
	return starts, nil
}

func (r *Recovery) noteLosses(report *RecoveryReport, p ids.Partition, known cluster.Partition, planned plan) {
	note := func(lost span, why string) {
		if !lost.empty() {
			report.Notes = append(report.Notes, Finding{p.String(), fmt.Sprintf("offsets %d to %d %s", lost.from, lost.until-1, why)})
		}
	}
	had := span{known.Start, known.End}
	note(had.within(span{0, planned.Start}), "are lost: the store does not have them")
	note(had.within(span{planned.Start, planned.wanted.from}), "were left out by --from-time, or removed by retention since")
	note(had.within(span{planned.wanted.until, known.StoredEnd()}), "are lost: the store does not have them")
	note(had.within(span{max(planned.wanted.until, known.StoredEnd()), known.End}), "are lost: they had not been tiered")
}

// lower returns a group's offsets in the restored partitions, each within its partition's range.
func (r *RecoveryReport) lower(group cluster.Group, ranges map[ids.Partition]span) (offsets []cluster.Offset) {
	for _, o := range group.Offsets {
		restored, ok := ranges[o.Place()]
		if !ok {
			continue
		}
		if o.Offset > restored.until {
			r.Notes = append(r.Notes, Finding{"group " + group.Name,
				fmt.Sprintf("its offset in %s is lowered from %d to the end, %d", o.Place(), o.Offset, restored.until)})
		}
		o.Offset = min(max(o.Offset, restored.from), restored.until)
		offsets = append(offsets, o)
	}
	return offsets
}
