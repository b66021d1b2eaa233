package kafka_test

import (
	"cmp"
	"encoding/binary"
	"fmt"
	"math/rand/v2"
	"os"
	"path"
	"path/filepath"
	"slices"
	"strconv"
	"testing"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kerr"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"

	"github.com/tiercel/tiercel/internal/testenv"
)

// tieredTopic is a topic that a broker has tiered, and what that broker says is in it.
type tieredTopic struct {
	name       string
	partitions [numPartitions]tieredPartition
}

type tieredPartition struct {
	start, brokerEnd int64
	// ends has, by isolation level, the offset at which a reader of the bucket must stop.
	ends    map[string]int64
	batches []wireBatch
	// records has what a client of the broker delivers, by isolation level.
	records map[string][]*kgo.Record
}

type wireBatch struct {
	kmsg.RecordBatch
	raw []byte
}

func (b wireBatch) next() int64 { return b.FirstOffset + int64(b.LastOffsetDelta) + 1 }

func printedSeed(t testing.TB) uint64 {
	seed, err := strconv.ParseUint(cmp.Or(os.Getenv("TIERCEL_TEST_KAFKA_SEED"), "1"), 10, 64)
	require.NoError(t, err)
	t.Logf("TIERCEL_TEST_KAFKA_SEED=%d", seed)
	return seed
}

// startTieringBroker returns a cluster of one broker, which tiers to the bucket.
func startTieringBroker(t testing.TB, r release) (*cluster, *bucket) {
	store, c := newBucket(t), newCluster(t, r)
	// The listener does not hold back a new group's first rebalance.
	c.brokers[0].set("offsets.topic.num.partitions=1", "group.initial.rebalance.delay.ms=0")
	newSidecarBeside(c.brokers[0], store).start()
	c.start()
	return c, store
}

// startListener starts a read-only sidecar that knows only the bucket, and returns its Kafka listener.
func startListener(t testing.TB, store *bucket, name string, settings ...string) (*sidecar, endpoint) {
	address := testenv.ReserveAddress(t)
	s := newSidecar(t, store, name, append(settings, "store.read.only=true", "kafka.listen="+address)...)
	s.start()
	return s, endpoint{t, address}
}

// tierTopic fills a topic in two leader epochs, and waits until all but its active segments are in the bucket.
func tierTopic(c *cluster, store *bucket, name string, random *rand.Rand) *tieredTopic {
	b := c.brokers[0]
	kafka, w := endpoint{c.t, b.address}, newTopicWriter(b, name, random)
	w.run(100)
	b.stop()
	c.start()
	// A restart during a copy would leave a segment in the bucket twice, and upset the count of segments.
	// The broker keeps its own copy of each, so that what it answers owes nothing to Tiercel.
	c.do("alter", name, "remote.storage.enable=true")
	w.run(100)
	w.finish()

	start := b.partitionBaseOffsets(name, startsLate)[2]
	deleted := ask[*kmsg.DeleteRecordsResponse](kafka, &kmsg.DeleteRecordsRequest{
		TimeoutMillis: int32(waitLimit.Milliseconds()),
		Topics: []kmsg.DeleteRecordsRequestTopic{{
			Topic: name, Partitions: []kmsg.DeleteRecordsRequestTopicPartition{{Partition: startsLate, Offset: start}},
		}},
	})
	require.Zero(c.t, deleted.Topics[0].Partitions[0].ErrorCode)

	topic := &tieredTopic{name: name}
	for number := range int32(numPartitions) {
		topic.partitions[number] = readPartition(kafka, name, number, awaitClosedSegments(b, store, name, number))
	}
	const codecBits = 0x07
	codecs := map[int16]bool{}
	for _, number := range writtenPartitions {
		for _, batch := range topic.partitions[number].batches {
			codecs[batch.Attributes&codecBits] = true
		}
		ends := topic.partitions[number].ends
		require.Equal(c.t, number == commitsLate || number == abortsLate, ends[committed] < ends[uncommitted],
			"whether a transaction is open at the bucket's end in partition %d", number)
	}
	require.Len(c.t, codecs, len(allCodecs))
	return topic
}

func (b *broker) partitionBaseOffsets(topic string, number int32) (offsets []int64) {
	for _, name := range glob(b.t, filepath.Join(b.dir, fmt.Sprint(topic, "-", number)), "*.log") {
		offsets = append(offsets, numbers(b.t, filepath.Base(name)[:20])...)
	}
	return offsets
}

// awaitClosedSegments waits until the bucket has just a partition's closed segments, and returns their end.
func awaitClosedSegments(b *broker, store *bucket, topic string, number int32) (end int64) {
	kafka := endpoint{b.t, b.address}
	await(b.t, fmt.Sprint("the closed segments of partition ", number), func() error {
		request := listOffsetsRequest(9, topic, number, latestTime)
		request.IsolationLevel = isolationLevel(committed)
		stable := ask[*kmsg.ListOffsetsResponse](kafka, request).Topics[0].Partitions[0].Offset
		bases := b.partitionBaseOffsets(topic, number)
		end = bases[len(bases)-1]
		manifests := slices.DeleteFunc(store.keys(topic), func(key string) bool {
			return path.Base(key) != "manifest.json" || path.Base(path.Dir(path.Dir(key))) != fmt.Sprint(number)
		})
		return errUnless(stable == kafka.offsetAt(topic, number, latestTime) &&
			bases[0] == kafka.offsetAt(topic, number, earliestTime) &&
			end == kafka.offsetAt(topic, number, latestTieredTime)+1 &&
			len(manifests) == len(bases)-1, fmt.Sprint(bases, manifests))
	})
	return end
}

// readPartition reads all of a partition from the broker.
func readPartition(kafka endpoint, topic string, number int32, bucketEnd int64) tieredPartition {
	p := tieredPartition{
		start: kafka.offsetAt(topic, number, earliestTime), brokerEnd: kafka.offsetAt(topic, number, latestTime),
		records: map[string][]*kgo.Record{},
	}
	for _, isolation := range []string{uncommitted, committed} {
		p.batches = nil
		for offset := p.start; offset < p.brokerEnd; offset = p.batches[len(p.batches)-1].next() {
			request := kmsg.NewPtrFetchRequest()
			request.Version, request.IsolationLevel = 12, isolationLevel(isolation)
			request.Topics = []kmsg.FetchRequestTopic{{
				Topic: topic, Partitions: []kmsg.FetchRequestTopicPartition{fetchPartition(number, offset, 1<<20)},
			}}
			answer := ask[*kmsg.FetchResponse](kafka, request).Topics[0].Partitions[0]
			require.NoError(kafka.t, kerr.ErrorForCode(answer.ErrorCode))
			batches, _ := wholeBatches(kafka.t, answer.RecordBatches)
			require.NotEmpty(kafka.t, batches)
			p.batches = append(p.batches, batches...)
			p.records[isolation] = append(p.records[isolation], deliver(kafka.t, answer, offset, isolation)...)
		}
	}
	p.ends = map[string]int64{uncommitted: bucketEnd, committed: lastStable(p.batches, bucketEnd)}
	return p
}

// lastStable returns the last stable offset of a log that is cut off at end.
func lastStable(batches []wireBatch, end int64) int64 {
	const transactional, control = 0x10, 0x20
	open := map[int64]int64{}
	for _, b := range batchesBelow(batches, end) {
		if _, begun := open[b.ProducerID]; b.Attributes&control != 0 {
			delete(open, b.ProducerID)
		} else if b.Attributes&transactional != 0 && !begun {
			open[b.ProducerID] = b.FirstOffset
		}
	}
	for _, first := range open {
		end = min(end, first)
	}
	return end
}

func batchesBelow(batches []wireBatch, end int64) []wireBatch {
	return slices.DeleteFunc(slices.Clone(batches), func(b wireBatch) bool { return b.FirstOffset >= end })
}

// wholeBatches returns the whole batches, and what is left of one that was cut.
func wholeBatches(t testing.TB, data []byte) (batches []wireBatch, rest []byte) {
	const offsetAndLength = 12
	for len(data) >= offsetAndLength {
		size := offsetAndLength + int(binary.BigEndian.Uint32(data[8:]))
		if size > len(data) {
			break
		}
		b := wireBatch{raw: data[:size]}
		require.NoError(t, b.ReadFrom(b.raw))
		batches, data = append(batches, b), data[size:]
	}
	return batches, data
}

// deliver returns the records that a client hands to its user.
func deliver(t testing.TB, answer kmsg.FetchResponseTopicPartition, offset int64, isolation string) []*kgo.Record {
	options := kgo.ProcessFetchPartitionOpts{Offset: offset, Partition: answer.Partition}
	if isolation == committed {
		options.IsolationLevel = kgo.ReadCommitted()
	}
	delivered, _ := kgo.ProcessFetchPartition(options, &answer, kgo.DefaultDecompressor(), nil)
	require.NoError(t, delivered.Err)
	return delivered.Records
}

// offsetsWithin returns the offsets of the records in [from, to).
func offsetsWithin(records []*kgo.Record, from, to int64) (offsets []int64) {
	for _, r := range records {
		if r.Offset >= from && r.Offset < to {
			offsets = append(offsets, r.Offset)
		}
	}
	return offsets
}
