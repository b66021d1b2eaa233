package bench

import (
	"context"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"

	"github.com/tiercel/tiercel/internal/testenv"
)

// trickle produces a record to the topic "live" every 10 ms, until ctx ends.
func trickle(ctx context.Context, producer *kgo.Client) {
	for ticks := time.Tick(10 * time.Millisecond); ctx.Err() == nil; <-ticks {
		producer.Produce(ctx, &kgo.Record{Topic: "live"}, nil)
	}
}

// backfill has one consumer replay history while it follows "live", and measures how old the live records are.
func backfill(b *testing.B, address string, history partition) figures {
	producer, err := kgo.NewClient(kgo.SeedBrokers(address), kgo.AllowAutoTopicCreation(), kgo.ProducerLinger(0))
	require.NoError(b, err)
	defer producer.Close()
	first, err := producer.ProduceSync(b.Context(), &kgo.Record{Topic: "live"}).First()
	require.NoError(b, err)
	consumer, err := greedyConsumer(address, map[string]map[int32]kgo.Offset{
		history.topic: {0: kgo.NewOffset().At(0)}, "live": {0: kgo.NewOffset().At(first.Offset + 1)},
	})
	require.NoError(b, err)
	defer consumer.Close()
	ctx, cancel := context.WithCancel(b.Context())
	defer cancel()
	go trickle(ctx, producer)

	var ages []float64
	began := time.Now()
	for left := history.endOffset; left > 0; {
		fetches := consumer.PollFetches(ctx)
		require.NoError(b, fetches.Err())
		for record := range fetches.RecordsAll() {
			if record.Topic == history.topic {
				left--
			} else {
				ages = append(ages, time.Since(record.Timestamp).Seconds()*1000)
			}
		}
	}
	require.NotEmpty(b, ages, "no live record came before the end of the history")
	return figures{
		speed:         float64(history.endOffset) * recordBytes / mib / time.Since(began).Seconds(),
		"live p50 ms": percentile(ages, 0.5), "live p99 ms": percentile(ages, 0.99),
	}
}

// BenchmarkCap shows what fetch.max.bytes buys a Kafka consumer that asks for 1 GiB in each fetch. The
// default memory budget also limits a reply, so all sides but one have a budget that does not.
func BenchmarkCap(b *testing.B) {
	segmentBytes := scaled[int64](gib / 2)
	r := newRig(b, 8*segmentBytes)
	history, address := r.tiered("history", 4, segmentBytes), testenv.ReserveAddress(b)
	r.behindProxy()
	with := func(name string, settings ...string) side {
		return side{name, func() figures {
			s := r.sidecar(append(settings, "kafka.listen="+address)...)
			defer s.stop()
			result := backfill(b, address, history)
			result[peakRSS] = testenv.PeakMiB(s.pid)
			return result
		}}
	}
	const ample = "memory.budget.bytes=8GiB"
	compare(b, min(*rounds, 3), with("no cap", ample, "fetch.max.bytes=1TiB"), with("default cap", ample),
		with("4 MiB cap", ample, "fetch.max.bytes=4MiB"), with("no cap, default budget", "fetch.max.bytes=1TiB"))
}
