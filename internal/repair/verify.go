package repair

import (
	"cmp"
	"context"
	"errors"
	"fmt"
	"io"
	"slices"
	"strings"
	"sync"
	"time"

	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/cluster"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/store"
)

// VerifyOptions are the arguments of Verify.
type VerifyOptions struct {
	// Deep reads every byte.
	Deep bool
	// Topic, and with it Partition, narrow the check.
	Topic     string
	Partition *int32
	Progress  Progress
}

// Finding is about one object, or the prefix of a partition.
type Finding struct {
	Key     string `json:"key"`
	Message string `json:"message"`
}

// VerifyReport is what Verify found.
type VerifyReport struct {
	Partitions int64 `json:"partitions"`
	Segments   int64 `json:"segments"`
	// Bytes is the size of the segments' logs.
	Bytes   int64     `json:"bytes"`
	Damaged []Finding `json:"damaged"`
	// Unchecked is what could not be checked, for example because an encryption key is missing.
	Unchecked []Finding `json:"unchecked"`
	// ClusterNote is set if the store was compared with a snapshot because the cluster did not answer.
	ClusterNote string `json:"cluster_note,omitempty"`
}

// Sound reports whether everything was checked, and is as it should be.
func (r VerifyReport) Sound() bool { return len(r.Damaged)+len(r.Unchecked) == 0 }

type verifier struct {
	*Store
	VerifyOptions
	meter meter

	mu         sync.Mutex
	outage     outage
	report     VerifyReport
	partitions map[ids.Partition]bool
	// ranges has the offsets from the first to the last that the store has of each partition.
	ranges map[ids.Partition]span
	// stateKeys has the keys of each hosted log's state objects, by topic name and partition.
	stateKeys map[ids.Partition][]string
}

// Verify checks segments, hosted logs' states and the continuity of offsets.
// Damage is in the report. An error means that it stopped early, and the report
// then has what was found until then.
func (s *Store) Verify(ctx context.Context, options VerifyOptions) (VerifyReport, error) {
	ctx, stop := context.WithCancelCause(ctx)
	defer stop(nil)
	v := &verifier{
		Store: s, VerifyOptions: options, meter: meter{report: options.Progress, total: -1}, outage: outage{stop: stop},
		report:     VerifyReport{Damaged: []Finding{}, Unchecked: []Finding{}},
		partitions: map[ids.Partition]bool{}, ranges: map[ids.Partition]span{}, stateKeys: map[ids.Partition][]string{},
	}
	err := v.run(ctx)
	for _, findings := range [][]Finding{v.report.Damaged, v.report.Unchecked} {
		slices.SortStableFunc(findings, func(a, b Finding) int { return strings.Compare(a.Key, b.Key) })
	}
	return v.report, cmp.Or(context.Cause(ctx), err)
}

func (v *verifier) run(ctx context.Context) error {
	snapshot, err := v.Snapshot(ctx)
	if catalog.Unusable(err) {
		v.note(ctx, problem{cluster.Prefix, err})
	} else if err != nil {
		return err
	}
	// The cluster itself may be there although no sidecar records it. The stored snapshot serves if it is not.
	if now, err := v.askCluster(ctx, snapshot); errors.Is(err, cluster.ErrOtherCluster) {
		v.note(ctx, problem{cluster.Prefix, err})
	} else if now != nil {
		snapshot = now
	} else if err != nil && snapshot == nil {
		v.note(ctx, problem{cluster.Prefix, errkind.Precondition.Errorf("the cluster cannot say what it has tiered: %w", err)})
	} else if err != nil {
		v.report.ClusterNote = fmt.Sprintf("the cluster cannot be asked, so the snapshot of %s stands for it: %v",
			time.UnixMilli(snapshot.TakenMs).UTC().Format(time.RFC3339), err)
	}
	prefixes, err := v.prefixes(ctx)
	if err == nil && v.Deep && v.Progress != nil {
		err = v.measure(ctx, prefixes)
	}
	if err == nil {
		err = v.checkSegments(ctx, prefixes)
	}
	if err != nil {
		return err
	}
	if v.Topic != "" && len(v.partitions)+len(v.stateKeys) == 0 && snapshot.Current(v.Topic) == nil {
		if v.Partition != nil {
			return errkind.NotFound.Errorf("the store has nothing of partition %s", ids.Partition{Topic: v.Topic, Number: *v.Partition})
		}
		return errkind.NotFound.Errorf("the store has nothing of topic %s", v.Topic)
	}
	v.checkLogs(ctx)
	v.checkCluster(ctx, snapshot)
	return nil
}

func (v *verifier) prefixes(ctx context.Context) (prefixes []string, err error) {
	if v.Topic == "" {
		return []string{""}, nil
	}
	if err := ids.CheckTopic(v.Topic); err != nil || v.Partition == nil {
		return []string{v.Topic + "/"}, err
	}
	err = v.list(ctx, store.ListRequest{Prefix: v.Topic + "/", Shallow: true}, func(listing store.Listing) {
		for _, dir := range listing.Prefixes {
			prefixes = append(prefixes, fmt.Sprintf("%s%d/", dir, *v.Partition))
		}
	})
	return prefixes, err
}

func (v *verifier) measure(ctx context.Context, prefixes []string) (err error) {
	v.meter.total = 0
	for i := 0; err == nil && i < len(prefixes); i++ {
		err = walk(ctx, v.bucket, prefixes[i], func(found segment.Objects) {
			if exists(found) {
				v.meter.total += found.ByName[segment.DataName].Size
			}
		})
	}
	return err
}

func (v *verifier) checkSegments(ctx context.Context, prefixes []string) (err error) {
	var group errgroup.Group
	group.SetLimit(parallelRequests)
	if v.Deep {
		group.SetLimit(parallelDownloads)
	}
	for i := 0; err == nil && i < len(prefixes); i++ {
		err = walk(ctx, stateSpotter{v.bucket, v.stateKeys}, prefixes[i], func(found segment.Objects) {
			if exists(found) {
				group.Go(func() error { v.checkSegment(ctx, found); return nil })
			}
		})
	}
	return cmp.Or(err, group.Wait())
}

// problem is a failed check of one key. It counts as damage if err is a DataLoss, and otherwise as unchecked.
type problem struct {
	key string
	err error
}

func (v *verifier) note(ctx context.Context, problems ...problem) {
	v.mu.Lock()
	defer v.mu.Unlock()
	for _, p := range problems {
		if errkind.DataLoss.Has(p.err) {
			v.report.Damaged = append(v.report.Damaged, Finding{p.key, p.err.Error()})
		} else if ctx.Err() == nil {
			v.report.Unchecked = append(v.report.Unchecked, Finding{p.key, p.err.Error()})
			v.outage.observe(p.err)
		}
	}
}

// checkSegment reports damage only if a second check, after a fresh listing, finds it too and the segment still exists
// afterwards. The segment may have been deleted or replaced since it was listed.
func (v *verifier) checkSegment(ctx context.Context, found segment.Objects) {
	size, problems := v.inspect(ctx, found, &v.meter)
	for recheck := 0; recheck < 2 && slices.ContainsFunc(problems, mayBeDamage); recheck++ {
		now, err := segment.List(ctx, v.bucket, found.ID)
		switch {
		case err != nil:
			problems = []problem{{found.ID.Dir(), err}}
		case !exists(now):
			return
		case recheck == 0:
			size, problems = v.inspect(ctx, now, new(meter))
		}
	}
	v.note(ctx, problems...)
	v.mu.Lock()
	defer v.mu.Unlock()
	v.partitions[found.ID.Partition] = true
	v.report.Segments++
	v.report.Bytes += size
}

func mayBeDamage(p problem) bool { return errkind.DataLoss.Has(p.err) || errkind.NotFound.Has(p.err) }

func (v *verifier) inspect(ctx context.Context, found segment.Objects, progress *meter) (size int64, problems []problem) {
	dir, unread := found.ID.Dir(), found.ByName[segment.DataName].Size
	defer func() { progress.add(unread) }()
	m, err := segment.ReadManifest(ctx, v.bucket, found.ID)
	if err != nil {
		return 0, []problem{{dir + segment.ManifestName, err}}
	}
	for _, name := range []string{segment.DataName, segment.IndexesName} {
		if err := m.CheckObject(found, name); err != nil {
			problems = append(problems, problem{m.Key(name), err})
		}
	}
	if !v.Deep || len(problems) > 0 {
		return m.FileBytes(), problems
	}
	r, err := v.reader(m)
	if err != nil {
		return m.FileBytes(), []problem{{m.Key(segment.DataName), err}}
	}
	err = r.Verify(ctx, func(plain int64) {
		stored := min(int64(float64(plain)/float64(m.Size)*float64(m.DataBytes)), unread)
		unread -= stored
		progress.add(stored)
	})
	if errors.Is(err, segment.ErrIndexesDamaged) {
		problems = append(problems, problem{m.Key(segment.IndexesName), err})
		// The data can still be checked, unless the chunk table is what is damaged.
		err = r.CopyLog(ctx, io.Discard, 0)
		if errors.Is(err, segment.ErrIndexesDamaged) {
			err = nil
		}
	}
	if err != nil && !errors.Is(err, context.Canceled) {
		problems = append(problems, problem{m.Key(segment.DataName), err})
	}
	return m.FileBytes(), problems
}
