package kafka_test

import (
	"fmt"
	"maps"
	"math/rand/v2"
	"slices"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
	"github.com/twmb/franz-go/pkg/kmsg"
)

// The partitions of a topic that a topicWriter fills. Each has a case of its own.
const (
	commitsLate   = iota // A transaction is open at the bucket's end, and commits on the broker.
	abortsLate           // Likewise, but it aborts.
	startsLate           // Its first segments are deleted.
	neverWritten         // The bucket has nothing of it.
	endsSettled          // No transaction is open at the bucket's end.
	numPartitions        // How many there are.
)

var writtenPartitions = []int32{commitsLate, abortsLate, startsLate, endsSettled}

const tinySegmentBytes = 16 << 10

var allCodecs = []kgo.CompressionCodec{
	kgo.NoCompression(), kgo.GzipCompression(), kgo.SnappyCompression(), kgo.Lz4Compression(), kgo.ZstdCompression(),
}

// topicWriter writes at random to a topic of several partitions, with a producer for each codec
// outside transactions, and another inside them. Keys, values and headers are text of one line.
type topicWriter struct {
	t                    testing.TB
	topic                string
	random               *rand.Rand
	plain, transactional []*kgo.Client
	// open is by index in transactional.
	open map[int]bool
}

// newTopicWriter creates the topic.
func newTopicWriter(b *broker, topic string, random *rand.Rand) *topicWriter {
	w := &topicWriter{t: b.t, topic: topic, random: random, open: map[int]bool{}}
	name, size, _ := strings.Cut(b.release.tinySegments(tinySegmentBytes), "=")
	created := ask[*kmsg.CreateTopicsResponse](endpoint{b.t, b.address}, &kmsg.CreateTopicsRequest{
		Version: 4, TimeoutMillis: int32(waitLimit.Milliseconds()),
		Topics: []kmsg.CreateTopicsRequestTopic{{
			Topic: topic, NumPartitions: numPartitions, ReplicationFactor: 1,
			Configs: []kmsg.CreateTopicsRequestTopicConfig{{Name: name, Value: &size}},
		}},
	})
	require.Zero(b.t, created.Topics[0].ErrorCode, asJSON(created))
	endpoint{b.t, b.address}.offsetAt(topic, endsSettled, latestTime)
	producer := func(options ...kgo.Opt) *kgo.Client {
		client, err := kgo.NewClient(append(options, kgo.SeedBrokers(b.address), kgo.DefaultProduceTopic(topic),
			kgo.RecordPartitioner(kgo.ManualPartitioner()), kgo.ManualFlushing(), kgo.DisableClientMetrics(),
			kgo.ProducerBatchMaxBytes(tinySegmentBytes/2), kgo.MetadataMinAge(100*time.Millisecond),
			kgo.RetryTimeout(waitLimit), kgo.RequestRetries(1000))...)
		require.NoError(b.t, err)
		b.t.Cleanup(client.Close)
		return client
	}
	for i, codec := range allCodecs {
		w.plain = append(w.plain, producer(kgo.ProducerBatchCompression(codec)))
		w.transactional = append(w.transactional, producer(kgo.ProducerBatchCompression(codec),
			kgo.TransactionalID(fmt.Sprint(topic, "-", i)), kgo.TransactionTimeout(10*time.Minute)))
	}
	return w
}

// run takes random steps, and then ends every transaction. Transactions overlap and span partitions,
// and one producer both commits and aborts. The first two of them last for most of the run.
func (w *topicWriter) run(steps int) {
	const longAborted, longCommitted = 0, 1
	for step := range steps {
		i := w.random.IntN(len(allCodecs))
		partitions := []int32{pick(w.random, writtenPartitions...), pick(w.random, writtenPartitions...)}
		switch choice := w.random.IntN(10); {
		case step == steps*3/4:
			w.end(longAborted, false)
			w.end(longCommitted, true)
		case choice < 3:
			w.write(w.plain[i], partitions...)
		case choice < 7 || !w.open[i] || i <= longCommitted && step < steps*3/4:
			w.write(w.begin(i), partitions...)
		default:
			w.end(i, w.random.IntN(2) == 0)
		}
	}
	for _, i := range slices.Sorted(maps.Keys(w.open)) {
		w.end(i, w.random.IntN(2) == 0)
	}
}

// finish leaves two markers in active segments, which are not tiered, and their records in closed ones.
func (w *topicWriter) finish() {
	w.write(w.begin(0), commitsLate)
	w.write(w.begin(1), abortsLate)
	for range 3 {
		for _, partition := range writtenPartitions {
			w.send(w.plain[0], &kgo.Record{Partition: partition, Value: w.letters(tinySegmentBytes * 2 / 5)})
		}
	}
	w.end(0, true)
	w.end(1, false)
}

func (w *topicWriter) begin(i int) *kgo.Client {
	if !w.open[i] {
		require.NoError(w.t, w.transactional[i].BeginTransaction())
		w.open[i] = true
	}
	return w.transactional[i]
}

func (w *topicWriter) end(i int, commit bool) {
	if w.open[i] {
		require.NoError(w.t, w.transactional[i].EndTransaction(w.t.Context(), kgo.TransactionEndTry(commit)))
		delete(w.open, i)
	}
}

// write sends records whose times are out of order, and close to those of the broker's markers.
func (w *topicWriter) write(producer *kgo.Client, partitions ...int32) {
	var records []*kgo.Record
	for _, partition := range partitions {
		for range 1 + w.random.IntN(8) {
			r := &kgo.Record{Partition: partition, Key: w.field(20), Value: w.field(1200)}
			r.Timestamp = time.Now().Add(time.Duration(w.random.IntN(100)-50) * time.Millisecond)
			for range w.random.IntN(3) {
				r.Headers = append(r.Headers, kgo.RecordHeader{Key: pick(w.random, "a", "b"), Value: w.field(10)})
			}
			records = append(records, r)
		}
	}
	w.send(producer, records...)
}

func (w *topicWriter) send(producer *kgo.Client, records ...*kgo.Record) {
	var outcome kgo.FirstErrPromise
	for _, r := range records {
		producer.Produce(w.t.Context(), r, outcome.Promise())
	}
	require.NoError(w.t, producer.Flush(w.t.Context()))
	require.NoError(w.t, outcome.Err())
}

// field is sometimes null and sometimes empty.
func (w *topicWriter) field(most int) []byte {
	if w.random.IntN(8) == 0 {
		return pick(w.random, nil, []byte{})
	}
	return w.letters(1 + w.random.IntN(most))
}

// letters repeats itself, since the producer sends uncompressed what a codec cannot shrink.
func (w *topicWriter) letters(count int) []byte {
	half := make([]byte, (count+1)/2)
	for i := range half {
		half[i] = 'a' + byte(w.random.IntN(26))
	}
	return slices.Repeat(half, 2)[:count]
}

func pick[T any](random *rand.Rand, choices ...T) T { return choices[random.IntN(len(choices))] }
