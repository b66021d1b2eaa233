package kafkaapi

import (
	"math/rand/v2"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/txn"
)

// randomPartition returns the same partition in our form and in kmsg's.
func randomPartition(random *rand.Rand, committed bool) (fetched, kmsg.FetchResponseTopicPartition) {
	ours, theirs := fetched{}, kmsg.NewFetchResponseTopicPartition()
	ours.Number, ours.start, ours.lastStable, ours.end = random.Int32(), random.Int64(), random.Int64(), random.Int64()
	theirs.Partition, theirs.RecordBatches = ours.Number, []byte{}
	if random.IntN(4) == 0 {
		ours.code = int16(1 + random.IntN(100))
		theirs.ErrorCode, theirs.HighWatermark = ours.code, -1
		return ours, theirs
	}
	theirs.LogStartOffset, theirs.LastStableOffset, theirs.HighWatermark = ours.start, ours.lastStable, ours.end
	if committed {
		theirs.AbortedTransactions = []kmsg.FetchResponseTopicPartitionAbortedTransaction{}
		for range random.IntN(3) * random.IntN(100) {
			a := txn.Aborted{ProducerID: random.Int64(), FirstOffset: random.Int64()}
			ours.aborted = append(ours.aborted, a)
			theirs.AbortedTransactions = append(theirs.AbortedTransactions, kmsg.FetchResponseTopicPartitionAbortedTransaction{
				ProducerID: a.ProducerID, FirstOffset: a.FirstOffset,
			})
		}
	}
	for range random.IntN(4) {
		data := make([]byte, 1+random.IntN(1<<random.IntN(16)))
		for i := range data {
			data[i] = byte(random.Int())
		}
		ours.pieces, ours.size = append(ours.pieces, piece{data: data}), ours.size+int64(len(data))
		theirs.RecordBatches = append(theirs.RecordBatches, data...)
	}
	if random.IntN(4) == 0 {
		ours.diverging = &ids.EpochStart{Epoch: random.Int32(), Offset: random.Int64()}
		theirs.DivergingEpoch.Epoch, theirs.DivergingEpoch.EndOffset = ours.diverging.Epoch, ours.diverging.Offset
	}
	return ours, theirs
}

func FuzzTheFetchReplyAgreesWithKmsg(f *testing.F) {
	for seed := range uint64(100) {
		f.Add(seed)
	}
	f.Fuzz(func(t *testing.T, seed uint64) {
		random, offered := rand.New(rand.NewPCG(seed, 0)), apis[kmsg.Fetch]
		version := offered.oldest + int16(random.IntN(int(offered.newest-offered.oldest)+1))
		theirs := kmsg.FetchResponse{Version: version, ErrorCode: int16(random.IntN(2))}
		ours := fetchReply{FetchResponse: theirs, committed: random.IntN(2) == 0}
		for range random.IntN(4) {
			name := strings.Repeat("t", random.IntN(250))
			ourTopic, theirTopic := fetchedTopic{name: name}, kmsg.FetchResponseTopic{Topic: name}
			for range random.IntN(5) {
				our, their := randomPartition(random, ours.committed)
				ourTopic.partitions = append(ourTopic.partitions, our)
				theirTopic.Partitions = append(theirTopic.Partitions, their)
			}
			ours.topics, theirs.Topics = append(ours.topics, ourTopic), append(theirs.Topics, theirTopic)
		}
		var encoded []byte
		for _, p := range ours.encode(nil) {
			encoded = append(encoded, p.data...)
		}
		require.Equal(t, theirs.AppendTo(nil), encoded)
	})
}
