package kafka_test

import (
	"fmt"
	"path/filepath"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testaiven"
)

// historyRecords make 1 GiB, which is eight times a sidecar's cache.
const historyRecords = 1_070_000

// pageCache names a topic that is not tiered, and the contestant that serves it. A broker sends such a topic
// straight from the page cache, so it shows the most that a client can take.
const pageCache = "page-cache"

// listen starts a sidecar with a Kafka listener, and with the default interval between passes.
func listen(b *testing.B, name string, s *sidecar) contestant {
	address := testenv.ReserveAddress(b)
	s.dir = filepath.Join(testenv.LargeDir(b, 4<<30), "data")
	s.settings = append(s.settings, "kafka.listen="+address, "remote.log.manager.task.interval.ms=30000")
	s.start()
	return contestant{name, address, []*process{s.process}}
}

func directBucket(b *testing.B) *bucket {
	store := newBucket(b)
	store.url = store.Endpoint
	return store
}

// tierHistory starts the broker, and leaves the topic "history" in its remote storage alone.
func (c *cluster) tierHistory() {
	c.start()
	c.createTiered("history", "segment.bytes=268435456")
	javaClient(c.driver).flood(c.brokers[0].address, "history", scaled(historyRecords), "1")
	c.tierAll("history")
}

func replayHistory(b *testing.B, d *driver, all ...contestant) {
	records := scaled(historyRecords)
	for i, client := range []loadClient{javaClient(d), franzClient(b)} {
		b.Run(client.name, func(b *testing.B) {
			contest(b, []int{replayWarmUps, 1}[i], func(c contestant) map[string]float64 {
				topic := "history"
				if c.name == pageCache {
					topic = pageCache
				}
				return c.cost(b, client, records, func() time.Duration { return client.drain(c.address, topic, records) })
			}, all...)
		})
	}
}

// BenchmarkListenerReplay reads history in MinIO through a broker with Tiercel's plugin, and from a listener.
func BenchmarkListenerReplay(b *testing.B) {
	all, store := releases(b), directBucket(b)
	var beside *sidecar
	c := newTunedCluster(b, all[len(all)-1], func(broker *broker) {
		beside = newSidecarBeside(broker, store, "remote.log.manager.task.interval.ms=30000")
		beside.start()
	})
	c.tierHistory()
	replayHistory(b, c.driver, contestant{"plugin", c.brokers[0].address, []*process{c.brokers[0].process, beside.process}},
		listen(b, "listener", newSidecar(b, store, "listener")))
}

// BenchmarkListenerAiven reads history in a directory through a broker with Aiven's plugin, and from a
// listener. The plugin has the chunk size and the cache that its README gives, which holds all the history.
func BenchmarkListenerAiven(b *testing.B) {
	b.Setenv("TIERCEL_TEST_KAFKA", aivenRelease)
	r, root, store := releases(b)[0], testenv.LargeDir(b, 6<<30), directBucket(b)
	files := []string{"store.url=file://" + testenv.LargeDir(b, 2<<30), "store.endpoint="}
	var beside *sidecar
	ours := newTunedCluster(b, r, func(broker *broker) {
		beside = newSidecarBeside(broker, store, files...)
		beside.start()
	})
	ours.tierHistory()
	for _, p := range []*process{ours.brokers[0].process, ours.process, beside.process} {
		p.stop()
	}
	theirs := newTunedCluster(b, r, func(broker *broker) {
		private, public := testaiven.KeyFiles(b)
		broker.tierThroughAiven(root, private, public)
		broker.set("rsm.config.chunk.size=4194304",
			"rsm.config.fetch.chunk.cache.class=io.aiven.kafka.tieredstorage.fetch.cache.DiskChunkCache",
			"rsm.config.fetch.chunk.cache.path="+testenv.LargeDir(b, 2<<30), "rsm.config.fetch.chunk.cache.size=17179869184",
			"rsm.config.fetch.chunk.cache.prefetch.max.size=16777216", "rsm.config.fetch.chunk.cache.retention.ms=600000")
	})
	theirs.tierHistory()
	aiven := contestant{"aiven", theirs.brokers[0].address, []*process{theirs.brokers[0].process}}
	aiven.createTopic(b, pageCache, 1, nil)
	javaClient(theirs.driver).flood(aiven.address, pageCache, scaled(historyRecords), "1")
	replayHistory(b, theirs.driver, aiven, listen(b, "listener", newSidecar(b, store, "listener", files...)),
		contestant{pageCache, aiven.address, aiven.processes})
}

// BenchmarkListenerHosted compares hosted logs with a broker's topics. Like the broker, "listener" keeps
// its records on the disk alone. "tiering" has the defaults, so it also sends them to MinIO as they come.
func BenchmarkListenerHosted(b *testing.B) {
	all, store := releases(b), directBucket(b)
	c := newTunedCluster(b, all[len(all)-1], func(*broker) {})
	c.start()
	kafka := contestant{"broker", c.brokers[0].address, []*process{c.brokers[0].process}}
	listener := listen(b, "listener", newSidecar(b, store, "listener", "remote.storage.enable=false"))
	tiering := listen(b, "tiering", newSidecar(b, directBucket(b), "tiering"))
	topics := 0
	newTopic := func(b *testing.B, c contestant, partitions int32, acks string) (string, func()) {
		settings := map[string]*string{}
		if acks == "all" && c.name == kafka.name {
			settings["flush.messages"] = new("1")
		}
		topics++
		topic := fmt.Sprint("topic-", topics)
		return topic, c.createTopic(b, topic, partitions, settings)
	}

	for _, client := range []loadClient{javaClient(c.driver), franzClient(b)} {
		for _, row := range []struct {
			acks       string
			partitions int32
			records    int
			others     []contestant
		}{
			{"1", 1, 250_000, []contestant{listener, tiering}}, {"1", 100, 250_000, []contestant{listener}},
			{"all", 1, 50_000, []contestant{listener}}, {"all", 100, 50_000, []contestant{listener}},
		} {
			b.Run(fmt.Sprintf("produce-%s-acks=%s-%d", client.name, row.acks, row.partitions), func(b *testing.B) {
				records := scaled(row.records)
				contest(b, 4, func(c contestant) map[string]float64 {
					topic, remove := newTopic(b, c, row.partitions, row.acks)
					defer remove()
					return c.cost(b, client, records, func() time.Duration { return client.flood(c.address, topic, records, row.acks) })
				}, append([]contestant{kafka}, row.others...)...)
			})
		}
		b.Run("read-"+client.name, func(b *testing.B) {
			records := scaled(historyRecords)
			for _, server := range []contestant{kafka, listener} {
				defer server.createTopic(b, client.name, 1, nil)()
				javaClient(c.driver).flood(server.address, client.name, records, "1")
			}
			contest(b, replayWarmUps, func(c contestant) map[string]float64 {
				return c.cost(b, client, records, func() time.Duration { return client.drain(c.address, client.name, records) })
			}, kafka, listener)
		})
	}
	for _, acks := range []string{"1", "all"} {
		b.Run("latency-acks="+acks, func(b *testing.B) {
			contest(b, 4, func(server contestant) map[string]float64 {
				topic, remove := newTopic(b, server, 1, acks)
				defer remove()
				took := c.load("relay", server.address, topic, scaled(3000), "acks="+acks, "linger.ms=0")
				require.Len(b, took, 2)
				return map[string]float64{"p50 ms": float64(took[0]) / 1e6, "p99 ms": float64(took[1]) / 1e6}
			}, kafka, listener)
		})
	}
}
