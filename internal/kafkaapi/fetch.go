package kafkaapi

import (
	"context"
	"slices"
	"time"

	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/fetch"
	"github.com/tiercel/tiercel/internal/ids"
)

const (
	maxFetchWait = 5 * time.Minute
	// maxFetchBytes leaves room, in a reply's 32-bit size, for all but the batches.
	maxFetchBytes = 1 << 30
	// lookupGrace is how long local partitions wait for the store to say where the others are.
	lookupGrace = 250 * time.Millisecond
	// retryPause holds back a reply that has a failure and no data. Clients fetch again at
	// once, and each try may cost a request to the store.
	retryPause = 250 * time.Millisecond
	// contentionCheck is how often a waiting fetch checks whether others wait for its memory.
	contentionCheck = time.Second
)

func init() {
	offer(api{key: kmsg.Fetch, oldest: 4, newest: 12}, (*Server).fetch)
}

func (s *Server) fetch(c *call, request *kmsg.FetchRequest) (kmsg.Response, error) {
	started := time.Now()
	reply := newFetchReply(request, s.Budget.NewReply())
	// No session is ever made, so a client cannot be continuing one.
	if request.Version >= 7 && request.SessionEpoch != 0 && request.SessionEpoch != -1 {
		reply.ErrorCode, reply.topics = s.code(c, "a session", kerr.FetchSessionIDNotFound, nil), nil
		return reply, nil
	}
	sent := false
	defer func() {
		if !sent {
			reply.free()
		}
	}()
	wait := min(time.Duration(request.MaxWaitMillis)*time.Millisecond, maxFetchWait)
	readable, err := s.locateAll(c, reply.partitions)
	if err != nil {
		return nil, err
	}
	if len(readable) > 0 {
		// As in Kafka, an error is told at once.
		prompt := len(readable) < len(reply.partitions) || request.MinBytes <= 0
		if err := s.read(c, request, reply, readable, wait, prompt); err != nil {
			return nil, err
		}
	}
	failed := false
	for _, p := range reply.partitions {
		p.code = s.code(c, p.Partition, p.err, storageError(request.Version, 6))
		failed = failed || isFailure(p.err) || p.refused
	}
	if reply.size == 0 && (failed || len(reply.partitions) == 0) {
		reply.memory.Keep(0)
		select {
		case <-time.After(min(wait, retryPause) - time.Since(started)):
		case <-c.ctx.Done():
		}
	}
	sent = true
	return reply, nil
}

// locateAll returns the partitions that can be read, and leaves an error in each other.
func (s *Server) locateAll(c *call, partitions []*fetched) ([]*fetched, error) {
	work, seen := newLookups(c), make(map[ids.Partition]bool, len(partitions))
	ctx := work.ctx
	isLocal := func(p *fetched) bool { return p.Number >= 0 && ids.CheckTopic(p.Topic) == nil && s.owns(p.Partition) }
	if slices.ContainsFunc(partitions, isLocal) {
		var cancel context.CancelFunc
		ctx, cancel = context.WithTimeout(ctx, lookupGrace)
		defer cancel()
	}
	byTopic := map[string][]*fetched{}
	for _, p := range partitions {
		if seen[p.Partition] {
			p.err = kerr.InvalidRequest
			continue
		}
		seen[p.Partition], byTopic[p.Topic] = true, append(byTopic[p.Topic], p)
	}
	for _, topic := range byTopic {
		locate := func(context.Context) {
			for _, p := range topic {
				p.Partition, p.err = s.locate(ctx, c, p.Partition)
			}
		}
		if len(byTopic) == 1 {
			locate(ctx)
		} else {
			work.start(locate)
		}
	}
	err := work.wait()
	return slices.DeleteFunc(slices.Clone(partitions), func(p *fetched) bool { return p.err != nil }), err
}

// read fills in the partitions. Memory is reserved only once the wait for data is over.
func (s *Server) read(
	c *call, request *kmsg.FetchRequest, reply *fetchReply, partitions []*fetched, wait time.Duration, prompt bool,
) error {
	c.connection.starved.putFirst(partitions)
	serverMost := s.Settings.Config().FetchMaxBytes
	query := fetch.Request{
		MaxBytes:      max(min(int64(request.MaxBytes), serverMost, maxFetchBytes), 1),
		MinBytes:      max(int64(request.MinBytes), 1),
		ReadCommitted: reply.committed,
		OneSegment:    true,
	}
	var wanted, allowed int64
	for _, p := range partitions {
		most := max(int64(p.asked.PartitionMaxBytes), 1)
		wanted += most
		query.Partitions = append(query.Partitions,
			fetch.Partition{Partition: p.Partition, Offset: p.asked.FetchOffset, MaxBytes: most, EmptyIfAbsent: true})
	}
	defer reply.memory.EndTurn()
	query.Reserve = func(remote bool) int64 {
		if want := min(wanted, query.MaxBytes); remote {
			allowed = reply.memory.ReserveRemote(c.ctx, want)
		} else {
			allowed = reply.memory.Reserve(want)
		}
		if allowed >= wanted {
			// The partitions' limits bound the reply. A first batch above its own must not use up the others'.
			return query.MaxBytes
		}
		return allowed
	}
	// Even a reader that is answered at once keeps its MaxWait, and so shares the check for new segments.
	query.MaxWait = max(wait, 0)
	if prompt {
		now := make(chan struct{})
		close(now)
		query.Hurry = now
	} else if wait > 0 {
		var stop func()
		query.Hurry, stop = s.hurry()
		defer stop()
	}
	var tally fetch.Tally
	cut, err := s.Reader.Fetch(c.ctx, query, func(frame fetch.Reply) error {
		tally.Add(frame)
		s.receive(reply, partitions[frame.Index], frame)
		return nil
	})
	s.Metrics.Fetched(tally.LocalBytes, tally.RemoteBytes)
	tally.Report(c.ctx, s.Tier)
	if cut && allowed == serverMost {
		s.Metrics.Capped()
	}
	for _, p := range partitions {
		reply.finish(p, allowed)
	}
	c.connection.starved.remember(partitions)
	return err
}

// receive checks the client's epochs against the very log that a frame came from.
func (s *Server) receive(reply *fetchReply, p *fetched, frame fetch.Reply) {
	if p.err == nil && !p.closed {
		p.err = s.checkEpoch(p.Partition, p.asked.CurrentLeaderEpoch, currentEpoch(frame.Hosted, frame.Epochs))
	}
	if last := p.asked.LastFetchedEpoch; p.err == nil && !p.closed && frame.Hosted && last >= 0 {
		switch epoch, end := endOfEpoch(true, frame.Epochs, frame.LogEnd, last); {
		case end < 0:
			p.err = kerr.OffsetOutOfRange
		case epoch < last || end < p.asked.FetchOffset:
			p.diverging, p.closed = &ids.EpochStart{Epoch: epoch, Offset: end}, true
		}
	}
	wasRefused := p.refused
	reply.add(p, frame)
	if p.refused && !wasRefused {
		s.refusals.Add(1)
	}
}

// hurry returns a channel that is closed when a fetch should stop waiting for data: at
// shutdown, or when other requests are waiting for the memory that it holds.
func (s *Server) hurry() (_ <-chan struct{}, stop func()) {
	ctx, cancel := context.WithCancel(s.stopping)
	timer := time.AfterFunc(contentionCheck, func() {
		for ticker := time.Tick(contentionCheck); !s.Budget.Reads.Contended(); {
			select {
			case <-ticker:
			case <-ctx.Done():
				return
			}
		}
		cancel()
	})
	return ctx.Done(), func() { timer.Stop(); cancel() }
}
