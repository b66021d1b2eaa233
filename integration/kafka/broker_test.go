package kafka_test

import (
	"fmt"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
)

// cluster is a set of KRaft brokers on loopback. The first is also the controller.
type cluster struct {
	*driver
	brokers []*broker
}

type broker struct {
	*process
	id       int
	release  release
	jvm      []string
	address  string
	dir      string
	settings []string
}

// newCluster returns a cluster with one broker for each release given, none of them started.
// The clients and the metadata version are those of the oldest.
func newCluster(t testing.TB, versions ...release) *cluster {
	root := testenv.LargeDir(t, 1<<30)
	c := &cluster{driver: newDriver(t, slices.Min(versions), quickJVM)}
	controller := testenv.ReserveAddress(t)
	replicas := strconv.Itoa(len(versions))
	for i, r := range versions {
		b := &broker{id: i + 1, release: r, jvm: quickJVM, address: testenv.ReserveAddress(t)}
		b.process = newProcess(t, fmt.Sprint("broker-", b.id))
		b.dir = filepath.Join(root, b.name)
		b.set("node.id="+strconv.Itoa(b.id), "log.dirs="+b.dir,
			"process.roles=broker", "listeners=PLAINTEXT://"+b.address, "advertised.listeners=PLAINTEXT://"+b.address,
			"controller.listener.names=CONTROLLER", "controller.quorum.voters=1@"+controller,
			"offsets.topic.replication.factor="+replicas, "transaction.state.log.replication.factor="+replicas,
			"transaction.state.log.min.isr=1", "transaction.state.log.num.partitions=1",
			"rlmm.config.remote.log.metadata.topic.replication.factor="+replicas,
			"auto.create.topics.enable=false", "auto.leader.rebalance.enable=false",
			"log.retention.ms=-1", "log.retention.check.interval.ms=300", "log.initial.task.delay.ms=0",
			"log.segment.delete.delay.ms=100", "log.cleaner.backoff.ms=300", "log.cleaner.dedupe.buffer.size=8388608")
		if i == 0 {
			b.set("process.roles=broker,controller", "listeners=PLAINTEXT://"+b.address+",CONTROLLER://"+controller)
		}
		c.brokers = append(c.brokers, b)
	}
	return c
}

// set adds key=value settings for the next start. The last one for a key wins.
func (b *broker) set(settings ...string) { b.settings = append(b.settings, settings...) }

// tierThrough adds the settings that docs/kafka.md gives, and short intervals.
func (b *broker) tierThrough(address string) {
	jar, err := pluginJar()
	require.NoError(b.t, err)
	b.set("remote.log.storage.system.enable=true",
		"remote.log.storage.manager.class.name=tiercel.kafka.TiercelRemoteStorageManager",
		"remote.log.storage.manager.class.path="+jar,
		"remote.log.metadata.manager.listener.name=PLAINTEXT",
		"remote.fetch.max.wait.ms=5000",
		"rsm.config.address="+address,
		"rlmm.config.remote.log.metadata.topic.num.partitions=1",
		"rlmm.config.remote.log.metadata.topic.min.isr=1",
		"remote.log.manager.task.interval.ms=300")
}

func (b *broker) partitionDir(topic string) string { return filepath.Join(b.dir, topic+"-0") }

// launch starts a broker, after formatting its disk if that is empty.
func (c *cluster) launch(b *broker) {
	c.t.Helper()
	file := b.dir + ".properties"
	require.NoError(c.t, os.WriteFile(file, []byte(strings.Join(b.settings, "\n")), 0o600))
	if _, err := os.Stat(filepath.Join(b.dir, "meta.properties")); err != nil {
		c.do("format", "format", "--config", file, "--cluster-id", "dGllcmNlbC10ZXN0LWlkMQ")
	}
	b.run(exec.Command("java", slices.Concat(b.jvm, []string{
		"-Dorg.slf4j.simpleLogger.showDateTime=true", "-cp", b.release.libs(), "kafka.Kafka", file,
	})...))
}

// start starts every broker that is not running, and waits until all serve.
func (c *cluster) start() {
	c.t.Helper()
	const started = "Kafka Server started"
	starts := map[*broker]int{}
	var addresses []string
	for _, b := range c.brokers {
		if !b.running() {
			starts[b] = strings.Count(b.log(), started)
			c.launch(b)
		}
		addresses = append(addresses, b.address)
	}
	for b, before := range starts {
		await(c.t, b.name+" to start", func() error {
			require.True(c.t, b.running(), "%s has exited", b.name)
			return errUnless(strings.Count(b.log(), started) > before, "no such line")
		})
	}
	c.do("connect", strings.Join(addresses, ","))
	await(c.t, "the brokers to be listed", func() error {
		ids, err := c.try("brokers")
		return errUnless(len(ids) == len(c.brokers), fmt.Sprint(ids, err))
	})
}

// create makes a topic of one partition on every broker, led by the last, and
// returns its id.
func (c *cluster) create(topic string, settings ...string) string {
	c.t.Helper()
	var replicas []string
	for _, b := range slices.Backward(c.brokers) {
		replicas = append(replicas, strconv.Itoa(b.id))
	}
	id := c.do(slices.Concat([]string{"create", topic, strings.Join(replicas, ","), "segment.bytes=1048576"}, settings)...)[0]
	c.awaitReplicas(topic, len(replicas), len(replicas))
	c.offsets(topic)
	return id
}

// createTiered makes a topic of which only the active segment stays on disk.
func (c *cluster) createTiered(topic string, settings ...string) string {
	c.t.Helper()
	return c.create(topic, append([]string{"remote.storage.enable=true", "local.retention.bytes=1"}, settings...)...)
}

// awaitTiered waits until the broker has deleted every segment but the active one.
func (c *cluster) awaitTiered(b *broker, topic string) offsets {
	c.t.Helper()
	await(c.t, b.name+" to delete its tiered segments", func() error {
		logs := glob(c.t, b.partitionDir(topic), "*.log")
		return errUnless(len(logs) == 1, logs)
	})
	return c.awaitOffsets(topic, "the local log to start later", func(o offsets) bool { return o.localStart > 0 })
}

// tierAll makes the broker roll its active segment and tier that too.
func (c *cluster) tierAll(topic string) {
	c.t.Helper()
	c.do("alter", topic, "local.retention.ms=1")
	c.awaitOffsets(topic, "the whole log to be tiered", func(o offsets) bool { return o.localStart == o.end })
}

// awaitCleaner waits until the log cleaner has compacted the topic up to the offset, or further.
func (b *broker) awaitCleaner(topic string, offset int64) {
	b.t.Helper()
	await(b.t, "the cleaner to compact "+topic, func() error {
		checkpoint, err := os.ReadFile(filepath.Join(b.dir, "cleaner-offset-checkpoint"))
		for line := range strings.Lines(string(checkpoint)) {
			cleaned, found := strings.CutPrefix(line, topic+" 0 ")
			if found && numbers(b.t, cleaned)[0] >= offset {
				return nil
			}
		}
		return fmt.Errorf("saw %q, %w", checkpoint, err)
	})
}

// baseOffsets returns the offset in the name of each of the topic's segments, in order.
func (b *broker) baseOffsets(topic string) (offsets []int64) {
	for _, name := range glob(b.t, b.partitionDir(topic), "*.log") {
		offsets = append(offsets, numbers(b.t, strings.TrimSuffix(filepath.Base(name), ".log"))...)
	}
	return offsets
}

func glob(t testing.TB, dir, pattern string) []string {
	names, err := filepath.Glob(filepath.Join(dir, pattern))
	require.NoError(t, err)
	return names
}
