package kafka_test

import (
	"context"
	"crypto/rand"
	"os"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kgo"
)

// valueBytes is the size of each record, here and in java/src/Loads.java.
const valueBytes = 1000

// loadClient is a Kafka client that puts a load on a server. It has its default settings.
type loadClient struct {
	name string
	pid  int
	// flood sends records with no key, and drain reads them from partition 0.
	flood func(address, topic string, count int, acks string) time.Duration
	drain func(address, topic string, count int) time.Duration
}

func (d *driver) load(command, address, topic string, count int, settings ...string) []int64 {
	words := []string{command, topic, strconv.Itoa(count), "bootstrap.servers=" + address}
	return numbers(d.t, d.do(append(words, settings...)...)...)
}

func javaClient(d *driver) loadClient {
	return loadClient{
		name: "java", pid: d.cmd.Process.Pid,
		flood: func(address, topic string, count int, acks string) time.Duration {
			return time.Duration(d.load("flood", address, topic, count, "acks="+acks)[0])
		},
		drain: func(address, topic string, count int) time.Duration {
			return time.Duration(d.load("drain", address, topic, count)[0])
		},
	}
}

// franzClient runs in this process. Unlike Kafka's producer it compresses by default, so that is turned off.
func franzClient(b *testing.B) loadClient {
	flood := func(address, topic string, count int, acks string) time.Duration {
		options := []kgo.Opt{kgo.DefaultProduceTopic(topic), kgo.ProducerBatchCompression(kgo.NoCompression())}
		if acks == "1" {
			options = append(options, kgo.RequiredAcks(kgo.LeaderAck()), kgo.DisableIdempotentWrite())
		}
		client, value := connectFranz(b, address, options...), make([]byte, valueBytes)
		defer client.Close()
		_, _ = rand.Read(value)
		began, acknowledged := time.Now(), kgo.AbortingFirstErrPromise(client)
		for range count {
			client.Produce(b.Context(), &kgo.Record{Value: value}, acknowledged.Promise())
		}
		require.NoError(b, client.Flush(b.Context()))
		require.NoError(b, acknowledged.Err())
		return time.Since(began)
	}
	drain := func(address, topic string, count int) time.Duration {
		began, start := time.Now(), map[string]map[int32]kgo.Offset{topic: {0: kgo.NewOffset().At(0)}}
		client := connectFranz(b, address, kgo.ConsumePartitions(start))
		defer client.Close()
		ctx, cancel := context.WithTimeout(b.Context(), waitLimit)
		defer cancel()
		for next := int64(0); next < int64(count); {
			fetches := client.PollFetches(ctx)
			require.NoError(b, fetches.Err())
			for record := range fetches.RecordsAll() {
				if record.Offset != next {
					b.Fatalf("offset %d is out of place", record.Offset)
				}
				next++
			}
		}
		return time.Since(began)
	}
	return loadClient{"franz-go", os.Getpid(), flood, drain}
}

func connectFranz(b *testing.B, address string, options ...kgo.Opt) *kgo.Client {
	client, err := kgo.NewClient(append(options, kgo.SeedBrokers(address))...)
	require.NoError(b, err)
	require.NoError(b, client.Ping(b.Context()))
	return client
}
