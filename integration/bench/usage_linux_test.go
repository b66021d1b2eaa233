package bench

import (
	"os"
	"strconv"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// The units that several rows share.
const (
	speed     = "MiB/s"
	cpuPerGiB = "CPU s/GiB"
	peakRSS   = "RSS MiB"
	seconds   = "seconds"
	overRead  = "downloaded/read"
	// leastRead is what the reader of a crowd got who got least.
	leastRead = "least read MiB"
	// machineBusy counts every process, MinIO included.
	machineBusy = "machine busy %"
)

func loadAverage() string {
	text, _ := os.ReadFile("/proc/loadavg")
	minute, _, _ := strings.Cut(string(text), " ")
	return minute
}

// stopwatch measures the time that passes, and how busy the machine is meanwhile.
type stopwatch struct {
	began       time.Time
	idle, total float64
}

func startStopwatch() stopwatch {
	w := stopwatch{began: time.Now()}
	text, _ := os.ReadFile("/proc/stat")
	for i, field := range strings.Fields(string(text))[1:9] {
		ticks, _ := strconv.ParseFloat(field, 64)
		if w.total += ticks; i == 3 || i == 4 { // idle, and waiting for a disk
			w.idle += ticks
		}
	}
	return w
}

func (w stopwatch) busy() float64 {
	now := startStopwatch()
	return 100 - 100*(now.idle-w.idle)/max(now.total-w.total, 1)
}

// stop returns the figures of moving size bytes with that much CPU and memory.
func (w stopwatch) stop(size int64, cpu time.Duration, peak float64) figures {
	took := time.Since(w.began).Seconds()
	return figures{
		seconds: took, speed: float64(size) / mib / took, machineBusy: w.busy(),
		cpuPerGiB: cpu.Seconds() / (float64(size) / gib), peakRSS: peak,
	}
}

// settle lets the previous run's work end, or gives up on a machine that stays busy.
func settle() {
	unix.Sync()
	for range scaled(int64(25)) {
		w := startStopwatch()
		if time.Sleep(200 * time.Millisecond); w.busy() < 15 {
			return
		}
	}
}
