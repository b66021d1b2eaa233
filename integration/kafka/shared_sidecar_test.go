package kafka_test

import (
	"os"
	"testing"

	"github.com/stretchr/testify/require"
)

// This is the set-up for Strimzi, which allows no sidecar container in a broker's pod.
func TestKafkaBrokersShareOneSidecar(t *testing.T) {
	if os.Getenv("TIERCEL_TEST_KAFKA") == "" {
		t.Skip("runs only with TIERCEL_TEST_KAFKA set, as by make test-kafka-all")
	}
	all := releases(t)
	store, c := newBucket(t), newCluster(t, all[len(all)-1], all[0])
	first, second := c.brokers[0], c.brokers[1]
	// It has no segment.roots, so it can read nothing from the brokers' disks.
	s := newSidecar(t, store, "shared-sidecar")
	for _, b := range c.brokers {
		b.tierThrough(s.address)
		b.set("rsm.config.shared.disk=false")
	}
	s.start()
	c.start()
	c.createTiered("left")
	c.createTiered("right")
	c.lead("left", first, second)
	histories := map[string]history{"left": {}, "right": {}}
	for topic, h := range histories {
		c.produceMixed(topic, h)
	}
	for topic, h := range histories {
		c.awaitTiered(first, topic)
		c.awaitTiered(second, topic)
		c.requireHistory(topic, h)
	}
	for _, b := range c.brokers {
		require.NotEmpty(t, b.copiedSegments(), "the copies of "+b.name)
	}

	t.Log("the sidecar is replaced, and each broker reads and continues what the other has copied")
	s.kill()
	c.lead("left", second, first)
	c.lead("right", first, second)
	for topic, h := range histories {
		h.add(c.produce(topic, 2500, 1000))
	}
	s.start()
	for topic, h := range histories {
		c.tierAll(topic)
		c.requireHistory(topic, h)
		s.requireConsume(topic, h)
	}
	output(t, store.tiercel([]string{"verify", "--deep"}))

	for topic := range histories {
		c.do("delete", topic)
		store.awaitEmpty(topic)
	}
}
