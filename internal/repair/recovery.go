package repair

import (
	"context"

	"github.com/tiercel/tiercel/internal/cluster"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
)

// RecoveryOptions are the same for each step of bringing a lost cluster back.
type RecoveryOptions struct {
	// FromTimeMs leaves out the segments before the first that has a record of that time or later.
	FromTimeMs *int64
	// IncludeDeleted brings back the records and topics that Kafka had deleted, as far as the store has them.
	IncludeDeleted bool
	Progress       Progress
}

// Recovery brings the topics and groups of a snapshot into a new cluster, in three steps: Prepare,
// RestoreDirs on each broker, and Finish. Each step can be repeated.
type Recovery struct {
	*Store
	RecoveryOptions
	snapshot *cluster.Snapshot
	// topics has one of each name.
	topics []cluster.Topic
}

// Recovery reads the snapshot.
func (s *Store) Recovery(ctx context.Context, options RecoveryOptions) (*Recovery, error) {
	snapshot, err := s.Snapshot(ctx)
	if err != nil {
		return nil, err
	} else if snapshot == nil {
		return nil, errkind.NotFound.Errorf("the store has no snapshot of a cluster, which sidecars write with " +
			"cluster.bootstrap.servers: restore each partition with --topic")
	}
	r := &Recovery{Store: s, RecoveryOptions: options, snapshot: snapshot}
	for _, t := range snapshot.Topics {
		chosen := snapshot.Current(t.Name)
		if named := snapshot.Named(t.Name); chosen == nil && options.IncludeDeleted {
			chosen = &named[0] // Newer topics come first.
		}
		if chosen != nil && chosen.ID == t.ID {
			r.topics = append(r.topics, t)
		}
	}
	return r, nil
}

// plan is what is restored of a partition.
type plan struct {
	lineage
	// wanted is empty at 0 if the store has nothing.
	wanted span
}

func (p plan) bytes() (bytes int64) {
	for _, run := range p.runs {
		if !run.within(p.wanted).empty() {
			bytes += run.segmentBytes
		}
	}
	return bytes
}

func (r *Recovery) plan(ctx context.Context, p ids.Partition) (plan, error) {
	l, _, err := r.lineage(ctx, p)
	if errkind.NotFound.Has(err) {
		l, err = lineage{}, nil
		l.Partition = p
	}
	if err != nil {
		return plan{}, err
	} else if l.unreadable != nil {
		return plan{}, l.unreadable
	}
	wanted := span{l.Start, l.End}
	if !r.IncludeDeleted {
		wanted.from = max(wanted.from, r.snapshot.Start(p))
	}
	if r.FromTimeMs != nil {
		wanted.from = max(wanted.from, l.firstFrom(*r.FromTimeMs))
	}
	planned := plan{lineage: l, wanted: span{wanted.from, max(wanted.from, wanted.until)}}
	for _, gap := range l.gaps {
		if !l.gapsAreNormal() && !gap.within(wanted).empty() {
			return plan{}, l.missing(gap)
		}
	}
	return planned, nil
}

// firstFrom returns the first offset of the first run that has a record of a time or later, or else the end of the last.
func (l lineage) firstFrom(timestampMs int64) int64 {
	end := l.Start
	for _, run := range l.runs {
		if run.maxTimestampMs >= timestampMs {
			return run.from
		}
		end = run.until
	}
	return end
}

// RecoveryReport is the outcome of a step.
type RecoveryReport struct {
	Topics     int `json:"topics"`
	Partitions int `json:"partitions"`
	Groups     int `json:"groups"`
	// Bytes are those of one replica of each partition.
	Bytes int64 `json:"bytes"`
	// SnapshotMs is when the old cluster was last seen to change.
	SnapshotMs int64 `json:"snapshot_ms"`
	// Notes has what was lost or changed, and Failed what must be mended before the step is repeated.
	Notes  []Finding `json:"notes"`
	Failed []Finding `json:"failed"`
}

func (r *Recovery) newReport() *RecoveryReport {
	return &RecoveryReport{SnapshotMs: r.snapshot.TakenMs, Notes: []Finding{}, Failed: []Finding{}}
}

// fail notes an error, and reports whether there was one.
func (r *RecoveryReport) fail(subject string, err error) bool {
	if err != nil {
		r.Failed = append(r.Failed, Finding{subject, err.Error()})
	}
	return err != nil
}
