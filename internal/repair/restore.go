package repair

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"

	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog"
)

// RestoreOptions are the arguments of Restore.
type RestoreOptions struct {
	// Partition needs its topic id only if several topics have had its name.
	Partition ids.Partition
	// To is the directory that gets the partition's directory.
	To string
	// AsTopicID, unless it is zero, goes into partition.metadata. If it is another
	// topic's, every batch gets the leader epoch 0.
	AsTopicID ids.ID
	// FromOffset and ToOffset are the first and the last offset wanted.
	FromOffset, ToOffset *int64
	// FromTimeMs leaves out the segments before the first that has a record of that time or later.
	FromTimeMs *int64
	Progress   Progress
	// intoNewCluster renames the producers, and aborts their open transactions.
	intoNewCluster bool
}

// Restored describes a restored partition.
type Restored struct {
	Dir     string `json:"dir"`
	TopicID ids.ID `json:"topic_id"`
	// LogEndOffset follows the last offset.
	LogStartOffset int64 `json:"log_start_offset"`
	LogEndOffset   int64 `json:"log_end_offset"`
	// WantedStartOffset is above LogStartOffset if it lies inside a batch.
	WantedStartOffset int64 `json:"wanted_start_offset"`
	Segments          int64 `json:"segments"`
	Bytes             int64 `json:"bytes"`
	// KeptBytes are those that an earlier run had written.
	KeptBytes int64 `json:"kept_bytes"`
	// NeedsDowngrade is true if a segment is too large for Kafka.
	NeedsDowngrade bool `json:"needs_downgrade"`
	// OpenTransactions have no marker among the restored offsets.
	OpenTransactions []Transaction `json:"open_transactions"`
	// DeletedNote is set if Kafka had deleted some of the records, or may have.
	DeletedNote string `json:"deleted_note,omitempty"`
}

// Transaction is a producer's transaction, from its first restored offset.
type Transaction struct {
	ProducerID  int64 `json:"producer_id"`
	FirstOffset int64 `json:"first_offset"`
}

// Restore writes a partition directory that Kafka or localog opens. The
// directory appears whole and durable, or not at all.
func (s *Store) Restore(ctx context.Context, options RestoreOptions) (Restored, error) {
	work, err := newWorkspace(options.To, options.Partition)
	if err != nil {
		return Restored{}, err
	}
	l, tail, err := s.lineageWithTail(ctx, options.Partition)
	if err != nil {
		return Restored{}, err
	}
	if tail.damage != nil && (options.ToOffset == nil || *options.ToOffset >= l.End) {
		return Restored{}, fmt.Errorf("%w; --to-offset %d restores what comes before", tail.damage, l.End-1)
	}
	wanted, err := options.choose(l)
	if err != nil {
		return Restored{}, err
	}
	result, err := s.write(ctx, work, l, tail, wanted, options)
	if err == nil && !l.Hosted {
		result.DeletedNote = s.deletedNote(ctx, l.Partition, result.WantedStartOffset)
	}
	return result, err
}

func (s *Store) write(
	ctx context.Context, work *workspace, l lineage, tail storedTail, wanted span, options RestoreOptions,
) (Restored, error) {
	if err := work.open(); err != nil {
		return Restored{}, err
	}
	defer work.close()
	files, err := s.restoreRuns(ctx, work, l.runs, wanted, options.Progress)
	if err != nil {
		return Restored{}, err
	}
	tailFiles, err := tail.restore(ctx, work, wanted)
	if err != nil {
		return Restored{}, err
	}
	files = append(files, tailFiles...)
	result, err := summarize(files, wanted)
	if err != nil {
		return Restored{}, err
	}
	result.Dir, result.TopicID = work.target, cmp.Or(options.AsTopicID, l.Partition.TopicID)
	if result.TopicID != l.Partition.TopicID {
		l.History = ids.History{{}}
		for _, f := range files {
			if err == nil && f.maxEpoch > 0 {
				err = resetEpochs(ctx, work.path(f.names[0]))
			}
		}
	}
	var markers []byte
	if err == nil && options.intoNewCluster {
		markers, err = retireProducers(ctx, work, files, result)
	}
	if err != nil {
		return Restored{}, err
	}
	small := map[string][]byte{
		kafkafile.PartitionMetadata: kafkafile.FormatTopicID(result.TopicID.String()),
		// Even an empty log gets the current epoch.
		kafkafile.LeaderEpochs: kafkafile.FormatEpochs(
			l.History.Within(result.LogStartOffset, max(result.LogEndOffset-1, result.LogStartOffset))),
	}
	// If the last offsets have no records, an empty segment marks the log's end with its name.
	if len(files) == 0 || files[len(files)-1].next < result.LogEndOffset || len(markers) > 0 {
		small[kafkafile.Name(result.LogEndOffset, kafkafile.Log)] = markers
	}
	var names []string
	for _, f := range files {
		names = append(names, f.names...)
	}
	return result, work.publish(names, small)
}

// choose returns the offsets to restore, if the store has them all.
func (o RestoreOptions) choose(l lineage) (span, error) {
	wanted := span{l.Start, l.End}
	if o.FromOffset != nil {
		wanted.from = *o.FromOffset
	}
	if o.FromTimeMs != nil {
		wanted.from = max(wanted.from, l.firstFrom(*o.FromTimeMs))
	}
	if o.ToOffset != nil {
		wanted.until = min(*o.ToOffset, l.End) + 1
	}
	const advice = "--from-offset and --to-offset together restore a range that avoids it"
	switch whole := o.FromOffset == nil && o.ToOffset == nil; {
	// A hosted log's range is in its state. A broker's topic might begin or end in the unreadable segment.
	case l.unreadable != nil && !l.Hosted && (o.FromOffset == nil || o.ToOffset == nil):
		return wanted, fmt.Errorf("%w; %s, though after a leader change that manifest alone may show some of those records to be from a lost epoch", l.unreadable, advice)
	case !whole && l.Start == l.End:
		return wanted, errkind.OutOfRange.Errorf("the store has no offsets of %s", l.Partition)
	case !whole && (wanted.empty() || wanted.from < l.Start || wanted.until > l.End):
		return wanted, errkind.OutOfRange.Errorf("--from-offset and --to-offset must lie, in that order, within %d to %d, which the store has of %s", l.Start, l.End-1, l.Partition)
	}
	for _, gap := range l.gaps {
		if !l.gapsAreNormal() && !gap.within(wanted).empty() {
			return wanted, fmt.Errorf("%w; %s", l.missing(gap), advice)
		}
	}
	return wanted, nil
}

func (s *Store) restoreRuns(ctx context.Context, work *workspace, all []run, wanted span, progress Progress) ([]*logFile, error) {
	var runs []run
	done := &meter{report: progress}
	for _, r := range all {
		r.span = r.within(wanted)
		if !r.empty() {
			runs = append(runs, r)
			done.total += r.segmentBytes
		}
	}
	files := make([]*logFile, len(runs))
	group, running := errgroup.WithContext(ctx)
	group.SetLimit(parallelDownloads)
	for i := 0; i < len(runs) && running.Err() == nil; i++ {
		group.Go(func() (err error) {
			files[i], err = s.restoreRun(running, work, runs[i], i == 0, done)
			if (errkind.DataLoss.Has(err) || errkind.NotFound.Has(err)) && s.gone(ctx, runs[i].id) {
				return errkind.Unavailable.Errorf("segment %s was deleted during the restore: run it again to go on without", runs[i].id)
			}
			return err
		})
	}
	if err := cmp.Or(group.Wait(), ctx.Err()); err != nil {
		return nil, err
	}
	return slices.DeleteFunc(files, func(f *logFile) bool { return f == nil }), nil
}

func summarize(files []*logFile, wanted span) (Restored, error) {
	r := Restored{LogStartOffset: wanted.until, LogEndOffset: wanted.until, WantedStartOffset: wanted.from, OpenTransactions: []Transaction{}}
	open := map[int64]int64{}
	for i, f := range files {
		if i > 0 && f.base < files[i-1].next {
			return r, disagreement(files[i-1].id, f.base)
		}
		r.LogStartOffset, r.LogEndOffset = min(r.LogStartOffset, f.base), max(r.LogEndOffset, f.next)
		r.Segments, r.Bytes, r.KeptBytes = r.Segments+1, r.Bytes+f.size(), r.KeptBytes+f.keptBytes
		r.NeedsDowngrade = r.NeedsDowngrade || f.size() > localog.MaxKafkaSegmentBytes
		maps.DeleteFunc(open, func(producer, _ int64) bool { return f.ended[producer] })
		for producer, offset := range f.open {
			if _, earlier := open[producer]; !earlier {
				open[producer] = offset
			}
		}
	}
	for producer, offset := range open {
		r.OpenTransactions = append(r.OpenTransactions, Transaction{producer, offset})
	}
	slices.SortFunc(r.OpenTransactions, func(a, b Transaction) int { return cmp.Compare(a.FirstOffset, b.FirstOffset) })
	return r, nil
}

func disagreement(id ids.SegmentID, offset int64) error {
	return errkind.DataLoss.Errorf("segment %s has offset %d inside a batch, where its neighbour has the end of one: they are not copies of one log", id, offset)
}
