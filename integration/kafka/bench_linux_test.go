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

// Each benchmark alternates between the things that it compares. Run them with -benchtime 1x.
const rounds, mib = 5, 1 << 20

// tunedJVM is what kafka-server-start.sh uses.
var tunedJVM = []string{"-Xms1g", "-Xmx1g", "-XX:+UseG1GC", "-XX:MaxGCPauseMillis=20", "-XX:MaxInlineLevel=15"}

type samples map[string][]float64

func (s samples) add(unit string, value float64) { s[unit] = append(s[unit], value) }

// measure runs rounds, and prints the median and the range of those after the warm-up.
func measure(b *testing.B, warmUps, count int, round func(seen samples)) {
	for range warmUps {
		round(samples{})
	}
	seen := samples{}
	for range count {
		round(seen)
	}
	b.ReportMetric(0, "ns/op")
	for _, unit := range slices.Sorted(maps.Keys(seen)) {
		values := slices.Sorted(slices.Values(seen[unit]))
		fmt.Printf("%s %s: %.4g (%.4g to %.4g)\n", b.Name(), unit, values[len(values)/2], values[0], values[len(values)-1])
	}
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
			measure(b, 1, rounds, func(seen samples) {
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
			})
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
	measure(b, 1, rounds, func(seen samples) {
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
	})
}

const crashVariable, crashBatches = "TIERCEL_TEST_CRASHING_WRITER", 132_000

func crashConfig() localog.Config {
	config := localog.DefaultConfig()
	config.SegmentBytes = localog.MaxKafkaSegmentBytes
	return config
}

// TestMain runs the tests, or acts as the crashing writer that BenchmarkKafkaRecovery starts.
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
