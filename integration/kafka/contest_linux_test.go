package kafka_test

import (
	"flag"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"github.com/twmb/franz-go/pkg/kadm"
	"golang.org/x/sys/unix"

	"github.com/tiercel/tiercel/internal/testenv"
)

var scale = flag.Float64("scale", 1, "multiplies the records and the warm-ups of the listener's benchmarks")

func scaled(full int) int { return max(int(float64(full)**scale), 1) }

// contestant is a server that speaks Kafka's protocol, and the processes whose cost counts as its own.
type contestant struct {
	name, address string
	processes     []*process
}

func (c contestant) cpu() (total time.Duration) {
	for _, p := range c.processes {
		total += testenv.CPUTime(p.cmd.Process.Pid)
	}
	return total
}

// contest runs a load on each contestant in turn, round after round. It prints their figures, and
// the ratios of all the others' to those of the first, which is the peer.
func contest(b *testing.B, warmUps int, load func(contestant) map[string]float64, all ...contestant) {
	round := 0
	measure(b, scaled(warmUps), rounds, func(seen samples) {
		figures := make([]map[string]float64, len(all))
		for turn := range all {
			i := (round + turn) % len(all)
			figures[i] = load(all[i])
		}
		round++
		for i, c := range all {
			for unit, value := range figures[i] {
				seen.add(unit+" of "+c.name, value)
				if i > 0 && !strings.Contains(unit, "'") {
					seen.add("ratio of "+unit+", "+c.name+" to "+all[0].name, value/figures[0][unit])
				}
			}
		}
	})
}

// cost returns the figures of work that moves that many records.
func (c contestant) cost(b *testing.B, client loadClient, records int, work func() time.Duration) map[string]float64 {
	unix.Sync()
	own, clients, machine := c.cpu(), testenv.CPUTime(client.pid), machineCPU(b)
	took, gib := work(), float64(records)*valueBytes/(1<<30)
	own, clients, machine = c.cpu()-own, testenv.CPUTime(client.pid)-clients, machineCPU(b)-machine
	var rss float64
	for _, p := range c.processes {
		rss += testenv.PeakMiB(p.cmd.Process.Pid)
	}
	return map[string]float64{
		"MiB/s": gib * 1024 / took.Seconds(), "RSS MiB": rss, "CPU s/GiB": own.Seconds() / gib,
		"client's CPU s/GiB": clients.Seconds() / gib,
		// The machine's time is sampled, and so can fall short of the processes' own.
		"store's and machine's CPU s/GiB": max(machine-own-clients, 0).Seconds() / gib,
	}
}

// createTopic returns once every partition answers. The result deletes the topic.
func (c contestant) createTopic(b *testing.B, topic string, partitions int32, settings map[string]*string) (remove func()) {
	admin := kadm.NewClient(connectFranz(b, c.address))
	b.Cleanup(admin.Close)
	_, err := admin.CreateTopic(b.Context(), partitions, 1, settings, topic)
	require.NoError(b, err)
	await(b, topic+" to have leaders", func() error {
		ends, err := admin.ListEndOffsets(b.Context(), topic)
		return errUnless(err == nil && ends.Error() == nil && len(ends[topic]) == int(partitions), err)
	})
	return func() {
		_, err := admin.DeleteTopic(b.Context(), topic)
		require.NoError(b, err)
		admin.Close()
	}
}

// newTunedCluster returns one broker that is not started, with the JVM and the intervals of a real one.
func newTunedCluster(b *testing.B, r release, tier func(*broker)) *cluster {
	c := newCluster(b, r)
	c.kill()
	c.driver = newDriver(b, r, tunedJVM)
	broker := c.brokers[0]
	broker.jvm = tunedJVM
	tier(broker)
	// The short intervals of the tests would take CPU from the work.
	broker.set("remote.log.manager.task.interval.ms=5000", "log.retention.check.interval.ms=5000", "log.cleaner.backoff.ms=15000")
	return c
}
