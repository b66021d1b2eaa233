package repair

import (
	"context"
	"errors"
	"fmt"
	"regexp"
	"slices"
	"strconv"

	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/store"
)

var stateKeyPattern = regexp.MustCompile(`^([^/]+)/hosted/(0|[1-9][0-9]*|topic)/[0-9]{20}\.json$`)

// topicRecords is the partition number under which a topic's own records are noted.
const topicRecords = -1

// stateSpotter picks hosted logs' states and their topics' records out of the listings that pass through it.
type stateSpotter struct {
	store.Bucket
	keys map[ids.Partition][]string
}

func (s stateSpotter) List(ctx context.Context, request store.ListRequest) (store.Listing, error) {
	listing, err := s.Bucket.List(ctx, request)
	for _, object := range listing.Objects {
		if match := stateKeyPattern.FindStringSubmatch(object.Key); match != nil && ids.CheckTopic(match[1]) == nil {
			number, err := strconv.ParseInt(match[2], 10, 32)
			if match[2] == "topic" {
				number, err = topicRecords, nil
			}
			if err == nil {
				name := ids.Partition{Topic: match[1], Number: int32(number)}
				s.keys[name] = append(s.keys[name], object.Key)
			}
		}
	}
	return listing, err
}

// checkLogs comes after checkSegments, which has found the partitions and states.
func (v *verifier) checkLogs(ctx context.Context) {
	var group errgroup.Group
	group.SetLimit(parallelDownloads)
	for name, keys := range v.stateKeys {
		group.Go(func() error { v.checkStates(ctx, name, keys); return nil })
	}
	_ = group.Wait()
	v.checkTails(ctx)
	v.report.Partitions = int64(len(v.partitions))
	for p := range v.partitions {
		if ctx.Err() == nil {
			group.Go(func() error { v.checkOffsets(ctx, p); return nil })
		}
	}
	_ = group.Wait()
}

// checkStates also adds the log that they describe to the partitions, since it
// may have lost all its segments.
func (v *verifier) checkStates(ctx context.Context, name ids.Partition, keys []string) {
	slices.Sort(keys)
	for _, key := range keys {
		var state *catalog.LogState
		var err error
		if name.Number == topicRecords {
			_, err = catalog.GetTopic(ctx, v.bucket, name.Topic, key)
		} else {
			state, err = catalog.GetState(ctx, v.bucket, name, key)
		}
		if err != nil && !errors.Is(err, store.ErrNotFound) {
			v.note(ctx, problem{key, err})
		} else if err == nil && key == keys[len(keys)-1] && state.Live() {
			v.mu.Lock()
			v.partitions[ids.Partition{Topic: name.Topic, TopicID: state.TopicID, Number: name.Number}] = true
			v.mu.Unlock()
		}
	}
}

func (v *verifier) checkOffsets(ctx context.Context, p ids.Partition) {
	l, gaps, err := v.lineage(ctx, p)
	if err == nil && len(gaps) > 0 && l.unreadable != nil && !errkind.DataLoss.Has(l.unreadable) {
		err = l.unreadable
	}
	if err == nil && l.Hosted && len(v.stateKeys[p.Name()]) == 0 {
		err = v.checkHasState(ctx, p)
	}
	if errkind.NotFound.Has(err) {
		return
	} else if err != nil {
		// A damaged object that is the cause has a finding of its own.
		v.note(ctx, problem{p.Prefix(), errkind.Precondition.Errorf("the offsets of %s cannot be followed: %w", p, err)})
		return
	}
	v.mu.Lock()
	v.ranges[p] = span{l.Start, l.End}
	v.mu.Unlock()
	for _, gap := range gaps {
		v.note(ctx, problem{p.Prefix(), l.missing(gap)})
	}
}

func (v *verifier) checkHasState(ctx context.Context, p ids.Partition) error {
	return v.withCatalog(func(known *catalog.Catalog) error {
		state, err := known.ReadState(ctx, p.Name())
		if err == nil && state == nil {
			prefix := fmt.Sprintf("%s/hosted/%d/", p.Topic, p.Number)
			v.note(ctx, problem{prefix, errkind.DataLoss.Errorf("%s has no state, though %s has segments of a hosted log", prefix, p.Prefix())})
		}
		return err
	})
}

func (l lineage) missing(gap span) error {
	return errkind.DataLoss.Errorf("no segment under %s holds offsets %d to %d of %s, which runs from %d to %d",
		l.Partition.Prefix(), gap.from, gap.until-1, l.Partition, l.Start, l.End-1)
}
