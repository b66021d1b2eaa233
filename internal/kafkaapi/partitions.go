package kafkaapi

import (
	"context"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
)

const (
	// storeTimeout ends a lookup before clients give up on the request, which most do after 30 s.
	// The listing goes on, for the next request.
	storeTimeout = 20 * time.Second
	// parallelLookups is how many topics or partitions of one request ask the store at once.
	parallelLookups = 16
	// noEpoch turns a client's checks of leader epochs off.
	noEpoch = -1
)

// owns reports whether this sidecar hosts a log.
func (s *Server) owns(name ids.Partition) bool {
	log, _ := s.Logs.Hosted(name)
	return log != nil
}

// foreignLog returns a partition of a topic that another sidecar hosts.
func (s *Server) foreignLog(topic string, layout catalog.Layout) (_ ids.Partition, found bool) {
	for number := range int32(min(layout.Partitions, maxTopicPartitions)) {
		if p := (ids.Partition{Topic: topic, Number: number}); layout.Epoch(number) != noEpoch && !s.owns(p) {
			return p, true
		}
	}
	return ids.Partition{}, false
}

// locate returns the partition that a client means by a name. It may have no segment yet.
func (s *Server) locate(ctx context.Context, c *call, name ids.Partition) (ids.Partition, error) {
	if err := s.may(c, auth.Read, name.Topic); err != nil {
		return name, err
	}
	if name.Number < 0 || ids.CheckTopic(name.Topic) != nil || s.Logs.Deleting(name.Topic) {
		return name, kerr.UnknownTopicOrPartition
	}
	if log, err := s.Logs.Hosted(name); err != nil {
		return name, err
	} else if log != nil {
		return log.Partition, nil
	}
	layout, err := s.directory.Locating(ctx, name)
	if err == nil && int64(name.Number) >= layout.Partitions {
		err = kerr.UnknownTopicOrPartition
	}
	return layout.Partition(name), err
}

// currentEpoch returns the epoch that clients are told. A broker's history has none,
// because its newest epoch lags the one that a client may have seen at the broker.
func currentEpoch(hosted bool, epochs ids.History) int32 {
	if !hosted || len(epochs) == 0 {
		return noEpoch
	}
	return epochs[len(epochs)-1].Epoch
}

// checkEpoch compares the epoch that a client knows with that of the log which was read.
func (s *Server) checkEpoch(p ids.Partition, given, current int32) error {
	if given == noEpoch || current == noEpoch || given == current {
		return nil
	}
	if given > current {
		return kerr.UnknownLeaderEpoch
	}
	// The client now asks for metadata, which must not give it the old epoch again.
	s.directory.Doubt(p.Topic, func(l catalog.Layout) bool {
		return l.Epoch(p.Number) == noEpoch || l.Epoch(p.Number) >= current
	})
	return kerr.FencedLeaderEpoch
}

// lookups runs the parts of one request that may ask the store.
type lookups struct {
	ctx    context.Context
	cancel context.CancelFunc
	group  errgroup.Group
}

func newLookups(c *call) *lookups { return lookupsUnder(c.ctx) }

// newChanges is for work that goes on if its client leaves, as it does in Kafka.
func newChanges(c *call) *lookups { return lookupsUnder(c.connection.running) }

func lookupsUnder(ctx context.Context) *lookups {
	l := new(lookups)
	l.ctx, l.cancel = context.WithTimeout(ctx, storeTimeout)
	l.group.SetLimit(parallelLookups)
	return l
}

func (l *lookups) start(work func(context.Context)) {
	l.group.Go(func() error { return errkind.Catch(func() error { work(l.ctx); return nil }) })
}

// wait fails only if some work panicked.
func (l *lookups) wait() error {
	defer l.cancel()
	return l.group.Wait()
}
