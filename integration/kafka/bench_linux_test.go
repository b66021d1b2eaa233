package kafka_test

import (
	"fmt"
	"maps"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/localog"
)

// Each benchmark runs its sides in turn, warms up for one round, and reports the
// medians of the rest. Run them with -benchtime 1x.
const rounds, mib = 5, 1 << 20

// tunedJVM is what kafka-server-start.sh uses.
var tunedJVM = []string{"-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20", "-XX:MaxInlineLevel=15"}

type samples map[string][]float64

func (s samples) add(unit string, value float64) { s[unit] = append(s[unit], value) }

func (s samples) report(b *testing.B) {
	b.ReportMetric(0, "ns/op")
	for unit, values := range s {
		s[unit] = slices.Sorted(slices.Values(values[1:]))
		b.ReportMetric(s[unit][rounds/2], unit)
	}
	for _, unit := range slices.Sorted(maps.Keys(s)) {
		fmt.Printf("%s %s: %.4g\n", b.Name(), unit, s[unit])
	}
}

// BenchmarkKafkaReplay has one consumer, with default settings, read 1 GiB from
// the broker's disk and 1 GiB through a sidecar with nothing cached.
func BenchmarkKafkaReplay(b *testing.B) {
	all := releases(b)
	r := all[len(all)-1]
	testenv.LargeDir(b, 6<<30)
	store, c := newBucket(b), newCluster(b, r)
	c.kill()
	c.driver = newDriver(b, r, tunedJVM)
	broker := c.brokers[0]
	broker.jvm = tunedJVM
	s := beside(broker, store)
	s.start()
	c.start()
	c.create("local", "segment.bytes=268435456")
	c.createTiered("tiered", "segment.bytes=268435456")
	const pieces, perPiece = 10, 103_000
	for range pieces {
		c.produce("local", perPiece, 1000)
		c.produce("tiered", perPiece, 1000)
	}
	c.tierAll("tiered")
	var size float64
	for _, name := range glob(b, broker.partitionDir("local"), "*.log") {
		info, err := os.Stat(name)
		require.NoError(b, err)
		size += float64(info.Size())
	}
	replay := func(topic string) (mibPerSecond float64) {
		result := numbers(b, c.do("replay", topic)...)
		require.EqualValues(b, pieces*perPiece, result[1])
		return size / mib / time.Duration(result[0]).Seconds()
	}

	seen := samples{}
	for range 1 + rounds {
		evict(b, broker.partitionDir("local"))
		cold := replay("local")
		seen.add("disk-MiB/s", cold)
		seen.add("page-cache-MiB/s", replay("local"))
		for _, delay := range []time.Duration{0, 30 * time.Millisecond} {
			s.stop()
			s.start()
			store.proxy.SetDelay(delay)
			store.proxy.Reset()
			tiered, gets := replay("tiered"), store.proxy.Count("Get")
			name := fmt.Sprint("tiered+", delay, "-")
			seen.add(name+"MiB/s", tiered)
			seen.add(name+"x-disk", tiered/cold)
			seen.add(name+"GETs/GiB", float64(gets.Requests)/size*(1<<30))
			seen.add(name+"x-bytes", float64(gets.BytesDown)/size)
		}
	}
	seen.report(b)
}

// BenchmarkKafkaAppend appends 1 GiB of 1,000-byte records as the leader, with
// every record checked, and syncs once at the end.
func BenchmarkKafkaAppend(b *testing.B) {
	all := releases(b)
	for name, records := range map[string]int{"16KiB": 16, "1MiB": 1024} {
		b.Run(name, func(b *testing.B) {
			root := testenv.LargeDir(b, 3<<30)
			d := newDriver(b, all[len(all)-1], tunedJVM)
			one, input, dir := uniformBatch(records, 1000), filepath.Join(root, "batch"), filepath.Join(root, "append-0")
			require.NoError(b, os.WriteFile(input, one, 0o600))
			times := (1 << 30) / len(one)
			rate := func(took time.Duration) float64 {
				require.NoError(b, os.RemoveAll(dir))
				unix.Sync()
				return float64(times*len(one)) / mib / took.Seconds()
			}
			seen := samples{}
			for range 1 + rounds {
				theirs := rate(time.Duration(numbers(b, d.do("write-log", dir, input, strconv.Itoa(times))...)[0]))
				log := openLog(b, dir, localog.DefaultConfig())
				began := time.Now()
				require.NoError(b, appendTimes(log, one, times))
				require.NoError(b, log.Sync())
				took := time.Since(began)
				require.NoError(b, log.Close())
				ours := rate(took)
				seen.add("kafka-MiB/s", theirs)
				seen.add("localog-MiB/s", ours)
				seen.add("x-kafka", ours/theirs)
			}
			seen.report(b)
		})
	}
}

// BenchmarkKafkaRecovery reopens, from a cold cache, a log whose writer was
// killed with an active segment of just under 2 GiB.
func BenchmarkKafkaRecovery(b *testing.B) {
	all := releases(b)
	root := testenv.LargeDir(b, 3<<30)
	d := newDriver(b, all[len(all)-1], tunedJVM)
	dir := filepath.Join(root, "crashed-0")
	seen := samples{}
	for range 1 + rounds {
		require.NoError(b, os.RemoveAll(dir))
		writer := exec.Command(os.Args[0])
		writer.Env = append(os.Environ(), crashVariable+"="+dir)
		require.EqualError(b, writer.Run(), "signal: killed")

		evict(b, dir)
		began := time.Now()
		log := openLog(b, dir, crashConfig())
		ours := time.Since(began)
		require.EqualValues(b, 16*crashBatches, log.Offsets().End)
		require.NoError(b, log.Close())

		// Kafka is told that it crashed, so it scans the segment whatever the files say.
		evict(b, dir)
		theirs := numbers(b, d.do("recover-log", dir)...)
		require.EqualValues(b, 16*crashBatches, theirs[1])
		seen.add("kafka-ms", float64(theirs[0])/1e6)
		seen.add("localog-ms", float64(ours)/1e6)
		seen.add("x-faster", float64(theirs[0])/float64(ours))
	}
	seen.report(b)
}

const crashVariable, crashBatches = "TIERCEL_TEST_CRASHING_WRITER", 132_000

func crashConfig() localog.Config {
	config := localog.DefaultConfig()
	config.SegmentBytes = localog.MaxKafkaSegmentBytes
	return config
}

// TestMain is the writer that BenchmarkKafkaRecovery starts, if asked to be.
func TestMain(m *testing.M) {
	dir := os.Getenv(crashVariable)
	if dir == "" {
		os.Exit(m.Run())
	}
	log, err := localog.Open(dir, localog.Options{Config: crashConfig()})
	if err == nil {
		err = appendTimes(log, uniformBatch(16, 1000), crashBatches)
	}
	if err == nil {
		err = unix.Kill(os.Getpid(), unix.SIGKILL)
	}
	panic(err)
}

func appendTimes(log *localog.Log, one []byte, times int) error {
	for range times {
		if _, err := log.Append(one, localog.AppendOptions{Buffered: true}); err != nil {
			return err
		}
	}
	return nil
}

// evict drops a directory's files from the page cache.
func evict(t testing.TB, dir string) {
	for _, name := range glob(t, dir, "*") {
		file, err := os.Open(name)
		require.NoError(t, err)
		require.NoError(t, file.Sync())
		require.NoError(t, unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_DONTNEED))
		require.NoError(t, file.Close())
	}
}
