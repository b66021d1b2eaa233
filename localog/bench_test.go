package localog

import (
	"fmt"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"runtime"
	"slices"
	"strconv"
	"sync"
	"sync/atomic"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/vfs"
	"github.com/tiercel/tiercel/localog/batch"
)

// These benchmarks write to $TMPDIR, which must be on the disk to be measured.

const gib = 1 << 30

func roomyDir(b *testing.B, needBytes int64) string {
	dir := b.TempDir()
	if _, free, err := (vfs.OS{}).Space(dir); err != nil || free < needBytes+gib {
		b.Skipf("SKIPPED: %s has %d bytes free, and %d are needed (%v)", dir, free, needBytes+gib, err)
	}
	return dir
}

// randomBatch returns a batch of exactly that size, with a record for each KiB.
func randomBatch(size int) []byte {
	records, random := make([]batch.Record, size>>10), rand.NewChaCha8([32]byte{})
	for i := range records {
		records[i] = batch.Record{Timestamp: 1700000000000, Value: make([]byte, 1000)}
		_, _ = random.Read(records[i].Value)
	}
	for {
		b := batch.Encode(nil, records)
		if len(b) == size {
			return b
		}
		records[0].Value = append(records[0].Value, make([]byte, max(size-len(b), 0))...)[:len(records[0].Value)+size-len(b)]
	}
}

// pour makes buffered appends of at most that many bytes in all.
func pour(l *Log, b []byte, total int64) error {
	for range total / int64(len(b)) {
		if _, err := l.Append(b, buffered); err != nil {
			return err
		}
	}
	return nil
}

func percentile[T int64 | float64 | time.Duration](samples []T, share float64) T {
	return slices.Sorted(slices.Values(samples))[int(share*float64(len(samples)))]
}

func reportMedian(b *testing.B, samples []float64, unit string) {
	b.ReportMetric(percentile(samples, 0.5), unit)
	b.Logf("%s: from %.2f to %.2f", unit, slices.Min(samples), slices.Max(samples))
}

func seconds(work func()) float64 {
	start := time.Now()
	work()
	return time.Since(start).Seconds()
}

// BenchmarkAppendAgainstDD gives dd blocks of the batches' size. One size is
// not whole pages, as real batches seldom are: that costs the kernel much more.
func BenchmarkAppendAgainstDD(b *testing.B) {
	const total = gib
	for _, size := range []int{16 << 10, 16300, 1 << 20} {
		b.Run(fmt.Sprint(size, "B"), func(b *testing.B) {
			dir, data := filepath.Join(roomyDir(b, total), "events-0"), randomBatch(size)
			var ours, ratios []float64
			for b.Loop() {
				l := open(b, dir, quiet(segmentsOf(gib)))
				logSeconds := seconds(func() {
					require.NoError(b, pour(l, data, total))
					require.NoError(b, l.Close())
				})
				require.NoError(b, os.RemoveAll(dir))
				dd := exec.Command("dd", "if=/dev/zero", "of="+dir, fmt.Sprint("bs=", size), fmt.Sprint("count=", total/size), "conv=fsync")
				ddSeconds := seconds(func() { require.NoError(b, dd.Run()) })
				require.NoError(b, os.Remove(dir))
				ours, ratios = append(ours, total/logSeconds/1e6), append(ratios, ddSeconds/logSeconds)
			}
			reportMedian(b, ours, "MB/s")
			reportMedian(b, ratios, "x-dd")
		})
	}
}

func BenchmarkGroupCommit(b *testing.B) {
	l, data := open(b, partitionDir(b), quiet(Config{})), randomBatch(1024)
	rate := func(writers int) float64 {
		var appends atomic.Int64
		var group sync.WaitGroup
		start := time.Now()
		for range writers {
			group.Go(func() {
				for time.Since(start) < time.Second {
					_, err := l.Append(data, synced)
					assert.NoError(b, err)
					appends.Add(1)
				}
			})
		}
		group.Wait()
		return float64(appends.Load()) / time.Since(start).Seconds()
	}
	var many, ratios []float64
	for b.Loop() {
		one, all := rate(1), rate(64)
		many, ratios = append(many, all), append(ratios, all/one)
	}
	reportMedian(b, many, "appends/s")
	reportMedian(b, ratios, "x-one-writer")
}

// BenchmarkRollLatency compares the 256 MiB around the roll of an 8 GiB segment with all the rest.
func BenchmarkRollLatency(b *testing.B) {
	const segmentBytes, window = 8 * gib, 128 << 20
	dir, data := filepath.Join(roomyDir(b, segmentBytes+gib), "events-0"), randomBatch(16300)
	var steady, rolling, ratios []float64
	for b.Loop() {
		l := open(b, dir, quiet(segmentsOf(segmentBytes)))
		latencies := make([]time.Duration, (segmentBytes+window)/len(data))
		for i := range latencies {
			start := time.Now()
			if _, err := l.Append(data, buffered); err != nil {
				b.Fatal(err)
			}
			latencies[i] = time.Since(start)
		}
		require.Equal(b, map[RollReason]int64{RollSize: 1}, l.Stats().Rolls)
		require.NoError(b, l.Close())
		require.NoError(b, os.RemoveAll(dir))
		first := (segmentBytes - window) / len(data)
		before, across := percentile(latencies[:first], 0.999), percentile(latencies[first:], 0.999)
		steady, ratios = append(steady, before.Seconds()*1e6), append(ratios, float64(across)/float64(before))
		rolling = append(rolling, latencies[segmentBytes/len(data)].Seconds()*1e6)
	}
	reportMedian(b, steady, "steady-p99.9-µs")
	reportMedian(b, rolling, "rolling-append-µs")
	reportMedian(b, ratios, "x-steady-p99.9")
}

func pourUntilKilled(args []string) error {
	l, err := Open(args[0], quiet(segmentsOf(MaxSegmentBytes)))
	for data := randomBatch(16300); err == nil; {
		err = pour(l, data, 1<<20)
		if err == nil {
			_, err = fmt.Println(l.size())
		}
	}
	return err
}

func liveHeap() float64 {
	var stats runtime.MemStats
	runtime.GC()
	runtime.GC() // pools take two
	runtime.ReadMemStats(&stats)
	return float64(stats.HeapAlloc)
}

// BenchmarkAfterKill kills a writer at full speed, once with an active segment
// of 1 GiB and once with 16 GiB, opens both, and looks up offsets in them.
func BenchmarkAfterKill(b *testing.B) {
	for b.Loop() {
		root := roomyDir(b, 18*gib)
		var logs []*Log
		for _, size := range []int64{1, 16} {
			dir, name := filepath.Join(root, fmt.Sprint("events-", size)), strconv.FormatInt(size, 10)+"GiB"
			killAt(b, child("pour", dir), size*gib)
			heap := liveHeap()
			b.ReportMetric(1000*seconds(func() { logs = append(logs, open(b, dir, quiet(Config{}))) }), "open-ms-"+name)
			b.ReportMetric((liveHeap()-heap)/1024, "heap-KiB-"+name)
			b.ReportMetric(float64(logs[len(logs)-1].Stats().BytesScanned)/(1<<20), "scanned-MiB-"+name)
		}
		lookUp := func(l *Log) float64 {
			const lookups = 20000
			random, end := rand.New(rand.NewPCG(1, 1)), l.Offsets().End
			return 1e6 / lookups * seconds(func() {
				for range lookups {
					r, err := l.Read(random.Int64N(end), ReadOptions{AtLeastOne: true})
					if err != nil || r.Close() != nil {
						b.Fatal(err)
					}
				}
			})
		}
		var large, ratios []float64
		for range 10 { // the first round fills the page cache
			small := lookUp(logs[0])
			large = append(large, lookUp(logs[1]))
			ratios = append(ratios, large[len(large)-1]/small)
		}
		reportMedian(b, large[1:], "lookup-µs-16GiB")
		reportMedian(b, ratios[1:], "lookup-x-1GiB")
		for _, l := range logs {
			require.NoError(b, l.Close())
		}
		require.NoError(b, os.RemoveAll(root))
	}
}

// BenchmarkSegmentSizes writes the same 16.5 GiB with two values of segment.bytes, and then reads from each GiB.
func BenchmarkSegmentSizes(b *testing.B) {
	const total = 16*gib + gib/2
	for _, size := range []int64{1, 16} {
		b.Run(fmt.Sprint(size, "GiB"), func(b *testing.B) {
			dir := filepath.Join(roomyDir(b, total), "events-0")
			for b.Loop() {
				l := open(b, dir, quiet(segmentsOf(size*gib)))
				require.NoError(b, pour(l, randomBatch(16300), total))
				require.NoError(b, l.maintaining(l.checkpoint))
				stats := l.Stats()
				for i := range int64(33) {
					_, _, err := readOnce(l, l.Offsets().End/33*i, ReadOptions{AtLeastOne: true})
					require.NoError(b, err)
				}
				names, err := os.ReadDir(dir)
				require.NoError(b, err)
				b.ReportMetric(float64(stats.Rolls[RollSize]), "rolls")
				b.ReportMetric(float64(len(names)), "files")
				b.ReportMetric(float64(stats.OpenFiles), "descriptors-writing")
				b.ReportMetric(float64(l.Stats().OpenFiles), "descriptors-after-reads")
				b.ReportMetric(float64(stats.Syncs), "syncs")
				b.ReportMetric(float64(stats.BytesWritten-l.size())/(1<<20), "MiB-written-beyond-log")
				require.NoError(b, l.Close())
				require.NoError(b, os.RemoveAll(dir))
			}
		})
	}
}
