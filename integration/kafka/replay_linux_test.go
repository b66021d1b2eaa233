package kafka_test

import (
	"os"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
)

const (
	replayPieces, recordsPerPiece = 10, 103_000
	// replayWarmUps is how many rounds the JIT compilers need: a round has only a thousand fetches.
	replayWarmUps = 20
)

// replayRig is one broker with the same 1 GiB in two topics, "local" and "tiered".
type replayRig struct {
	*cluster
	size int64
	// watched are the processes whose CPU time is reported.
	watched map[string]*process
}

func newReplayRig(b *testing.B, r release, tier func(*broker)) *replayRig {
	c := newTunedCluster(b, r, tier)
	broker := c.brokers[0]
	c.start()
	c.create("local", "segment.bytes=268435456")
	c.createTiered("tiered", "segment.bytes=268435456")
	for range replayPieces {
		c.produce("local", recordsPerPiece, 1000)
		c.produce("tiered", recordsPerPiece, 1000)
	}
	c.tierAll("tiered")
	rig := &replayRig{cluster: c, watched: map[string]*process{"broker": broker.process, "consumer": c.process}}
	for _, name := range glob(b, broker.partitionDir("local"), "*.log") {
		info, err := os.Stat(name)
		require.NoError(b, err)
		rig.size += info.Size()
	}
	return rig
}

// replay reads a topic, and records under name the speed and each process's CPU time.
func (r *replayRig) replay(topic string, seen samples, name string) (mibPerSecond float64) {
	before, machineBefore := map[string]time.Duration{}, machineCPU(r.t)
	for who, p := range r.watched {
		before[who] = testenv.CPUTime(p.cmd.Process.Pid)
	}
	result := numbers(r.t, r.do("replay", topic)...)
	require.EqualValues(r.t, replayPieces*recordsPerPiece, result[1])
	others, gib := machineCPU(r.t)-machineBefore, float64(r.size)/(1<<30)
	for who, p := range r.watched {
		used := testenv.CPUTime(p.cmd.Process.Pid) - before[who]
		seen.add(name+"-CPU-s/GiB-"+who, used.Seconds()/gib)
		others -= used
	}
	seen.add(name+"-CPU-s/GiB-others", others.Seconds()/gib)
	mibPerSecond = float64(r.size) / mib / time.Duration(result[0]).Seconds()
	seen.add(name+"-MiB/s", mibPerSecond)
	return mibPerSecond
}

func (r *replayRig) replayDisk(seen samples, name string) (mibPerSecond float64) {
	evict(r.t, r.brokers[0].partitionDir("local"))
	return r.replay("local", seen, name)
}

// machineCPU is the time that all cores have been busy.
func machineCPU(t testing.TB) (busy time.Duration) {
	text, err := os.ReadFile("/proc/stat")
	require.NoError(t, err)
	for _, column := range []int{1, 2, 3, 6, 7} { // user, nice, system, irq, softirq
		ticks, err := strconv.ParseInt(strings.Fields(string(text))[column], 10, 64)
		require.NoError(t, err)
		busy += time.Duration(ticks) * 10 * time.Millisecond
	}
	return busy
}

// BenchmarkKafkaReplay has one consumer, with default settings, read 1 GiB from
// the broker's disk and 1 GiB through a sidecar. Its cache is an eighth of that
// size, so every round downloads all of it, as the rounds behind the proxy show.
// A second broker reads through java/src/FileStore.java, which costs next to nothing.
func BenchmarkKafkaReplay(b *testing.B) {
	all := releases(b)
	r, root, store := all[len(all)-1], testenv.LargeDir(b, 9<<30), newBucket(b)
	var s *sidecar
	ours := newReplayRig(b, r, func(broker *broker) {
		s = newSidecarBeside(broker, store, "remote.log.manager.task.interval.ms=30000")
		s.start()
	})
	ours.watched["sidecar"] = s.process
	files := newReplayRig(b, r, func(broker *broker) {
		broker.tierThrough("")
		broker.set("remote.log.storage.manager.class.name=FileStore", "remote.log.storage.manager.class.path="+r.path("classes"), "rsm.config.dir="+root)
	})
	restart := func(url string) {
		store.url = url
		s.stop()
		s.start()
	}

	restart(store.Endpoint)
	measure(b, replayWarmUps, 2*rounds-1, func(seen samples) {
		disk := ours.replayDisk(seen, "disk")
		tiered, peer := ours.replay("tiered", seen, "tiercel"), files.replay("tiered", seen, "file-plugin")
		seen.add("tiercel-x-disk", tiered/disk)
		seen.add("file-plugin-x-disk", peer/disk)
	})

	restart(store.proxy.URL)
	store.proxy.SetDelay(30 * time.Millisecond)
	measure(b, 1, rounds, func(seen samples) {
		store.proxy.Reset()
		ours.replay("tiered", seen, "delayed")
		gets := store.proxy.Count("Get")
		seen.add("delayed-GETs/GiB", float64(gets.Requests)/float64(ours.size)*(1<<30))
		seen.add("delayed-x-bytes", float64(gets.BytesDown)/float64(ours.size))
	})
}
