package kafka_test

import (
	"bytes"
	"fmt"
	"math"
	"slices"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"
)

func (c *comparison) someFetch(version int16, isolation string) *kmsg.FetchRequest {
	limit := func() int32 {
		return pick(c.random, 0, 1, c.random.Int32N(2000), c.random.Int32N(3*tinySegmentBytes), 1<<20, math.MaxInt32)
	}
	request := kmsg.NewPtrFetchRequest()
	request.Version, request.IsolationLevel = version, isolationLevel(isolation)
	request.MinBytes, request.MaxBytes = c.random.Int32N(2), pick(c.random, limit(), math.MaxInt32)
	request.SessionEpoch = pick[int32](c.random, -1, -1, 0)
	if c.random.IntN(50) == 0 {
		request.SessionID, request.SessionEpoch = 12345, 3
	}
	named := map[string]bool{}
	for range pick(c.random, 0, 1, 1, 1, 1, 2, 3, 6) {
		topic, number, p := c.somePartition()
		if named[fmt.Sprint(topic, number)] {
			continue
		}
		named[fmt.Sprint(topic, number)] = true
		asked := fetchPartition(number, c.someOffset(p), limit())
		asked.CurrentLeaderEpoch = c.knownEpoch(p)
		if last := len(request.Topics) - 1; last < 0 || request.Topics[last].Topic != topic {
			request.Topics = append(request.Topics, kmsg.FetchRequestTopic{Topic: topic})
		}
		last := &request.Topics[len(request.Topics)-1]
		last.Partitions = append(last.Partitions, asked)
	}
	return request
}

// someOffset leaves out those past the bucket's end that the broker has.
func (c *comparison) someOffset(p *tieredPartition) int64 {
	if p == nil {
		return 0
	}
	end := p.ends[uncommitted]
	if c.random.IntN(4) > 0 {
		return p.start + c.random.Int64N(end-p.start+1)
	}
	return pick(c.random, -1, p.start-1, p.start, p.ends[committed]-1, p.ends[committed], end-1, end,
		p.brokerEnd+1, math.MaxInt64)
}

// answersByPartition lets replies be compared whatever their order: Kafka puts unknown partitions last.
func answersByPartition(reply *kmsg.FetchResponse) map[string]kmsg.FetchResponseTopicPartition {
	answers := map[string]kmsg.FetchResponseTopicPartition{}
	for _, topic := range reply.Topics {
		for _, answer := range topic.Partitions {
			answers[fmt.Sprint(topic.Topic, "-", answer.Partition)] = answer
		}
	}
	return answers
}

func (c *comparison) fetch(version int16) {
	isolation := pick(c.random, uncommitted, committed)
	request := c.someFetch(version, isolation)
	want, got := ask[*kmsg.FetchResponse](c.kafka, request), ask[*kmsg.FetchResponse](c.listener, request)
	wanted, gotten := answersByPartition(want), answersByPartition(got)
	// A server may decline to open a session, and the listener always does.
	c.same("the reply's header", request,
		[]any{want.ErrorCode, want.ThrottleMillis, 0, len(wanted)},
		[]any{got.ErrorCode, got.ThrottleMillis, got.SessionID, len(gotten)})

	var brokerHasData bool
	var size, batches int
	for _, topic := range request.Topics {
		for _, asked := range topic.Partitions {
			name := fmt.Sprint(topic.Topic, "-", asked.Partition)
			brokers, listeners := wanted[name], gotten[name]
			if want.ErrorCode != 0 || brokers.ErrorCode != 0 || listeners.ErrorCode != 0 {
				// Beside an error, Kafka's list of aborted transactions is null or empty by chance.
				if len(brokers.AbortedTransactions) == 0 {
					brokers.AbortedTransactions = nil
				}
				brokers.RecordBatches = brokers.RecordBatches[:min(len(brokers.RecordBatches), 8)]
				codes := fmt.Sprint("errors ", brokers.ErrorCode, " and ", listeners.ErrorCode)
				c.same(codes, request, brokers, listeners)
				continue
			}
			owed, given := c.fetched(request, isolation, asked, brokers, listeners)
			// Only a reply's first batch may pass a limit.
			if len(listeners.RecordBatches) > int(asked.PartitionMaxBytes) {
				c.same("batches past the partition's limit", request, 1, batches+given)
			}
			// Partitions that compete for the reply's limit may share it differently.
			if len(wanted) == 1 || request.MaxBytes == math.MaxInt32 {
				c.same("how many batches, at least", request, owed, min(owed, given))
			}
			brokerHasData = brokerHasData || owed > 0
			size, batches = size+len(listeners.RecordBatches), batches+given
		}
	}
	if size > int(request.MaxBytes) {
		c.same("batches past the reply's limit", request, 1, batches)
	}
	if brokerHasData {
		c.same("whether there is data", request, true, batches > 0)
	}
}

// fetched compares one partition's answers, and returns how many batches the listener owes, and how many it gave.
func (c *comparison) fetched(
	request *kmsg.FetchRequest, isolation string, asked kmsg.FetchRequestTopicPartition,
	want, got kmsg.FetchResponseTopicPartition,
) (owed, given int) {
	p := &c.topic.partitions[asked.Partition]
	// The broker cuts a reply in mid-batch, which clients drop, and its log goes on past the bucket's end.
	wantBatches, _ := wholeBatches(c.t, want.RecordBatches)
	wantBatches = batchesBelow(wantBatches, p.ends[isolation])
	want.HighWatermark = min(want.HighWatermark, p.ends[uncommitted])
	// The listener looks for open transactions only at read_committed, since that may take a scan.
	want.LastStableOffset = min(want.LastStableOffset, p.ends[isolation])
	gotBatches, rest := wholeBatches(c.t, got.RecordBatches)
	require.Empty(c.t, rest, describeRequest(request))

	// The two may end a reply at different batches, so each is compared with the broker's whole log.
	log := slices.DeleteFunc(batchesBelow(p.batches, p.ends[isolation]), func(b wireBatch) bool {
		return b.next() <= asked.FetchOffset
	})
	for _, batches := range [][]wireBatch{wantBatches, gotBatches} {
		require.LessOrEqual(c.t, len(batches), len(log), "batches past the end: %s", describeRequest(request))
		for i, b := range batches {
			require.True(c.t, bytes.Equal(log[i].raw, b.raw), "batch %d of %s", i, describeRequest(request))
		}
	}
	if len(gotBatches) > 0 {
		c.same("the offsets delivered", request,
			offsetsWithin(p.records[isolation], asked.FetchOffset, gotBatches[len(gotBatches)-1].next()),
			offsetsWithin(deliver(c.t, got, asked.FetchOffset, isolation), 0, math.MaxInt64))
	}

	shared := log[:min(len(wantBatches), len(gotBatches))]
	for _, answer := range []*kmsg.FetchResponseTopicPartition{&want, &got} {
		answer.RecordBatches = answer.RecordBatches[:0]
		if isolation == committed {
			answer.AbortedTransactions = concerning(answer.AbortedTransactions, shared)
		}
	}
	c.same("a partition's answer, "+isolation, request, want, got)

	// Both end a reply with a segment. The listener also ends it with a leader epoch, by which it finds segments.
	for _, b := range wantBatches {
		if b.PartitionLeaderEpoch == wantBatches[0].PartitionLeaderEpoch {
			owed++
		}
	}
	return owed, len(gotBatches)
}

// concerning returns the aborted transactions that a client applies to the batches, each with the first batch
// that it applies to. Kafka may list more, and gives a transaction's start in an earlier segment.
func concerning(aborted []kmsg.FetchResponseTopicPartitionAbortedTransaction, batches []wireBatch) (
	kept []kmsg.FetchResponseTopicPartitionAbortedTransaction,
) {
	for _, a := range aborted {
		first := slices.IndexFunc(batches, func(b wireBatch) bool {
			return b.ProducerID == a.ProducerID && b.next() > a.FirstOffset
		})
		if first >= 0 {
			a.FirstOffset = batches[first].FirstOffset
			kept = append(kept, a)
		}
	}
	sortByJSON(kept)
	return kept
}
