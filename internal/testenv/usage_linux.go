package testenv

import (
	"fmt"
	"os"
	"strings"
	"time"

	"golang.org/x/sys/unix"
)

// CPUTime returns a process's user and system time, by reading the clock that clock_getcpuclockid(3) would return.
func CPUTime(pid int) time.Duration {
	var now unix.Timespec
	if err := unix.ClockGettime(int32(^pid<<3|2), &now); err != nil { //nolint:gosec // a pid has 22 bits
		panic(fmt.Errorf("the CPU time of process %d: %w", pid, err))
	}
	return time.Duration(now.Nano())
}

// PeakMiB returns a process's peak resident memory, or 0 once it has ended. The peak that
// wait(2) reports would include the parent's, which a child inherits.
func PeakMiB(pid int) (peak float64) {
	text, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", pid))
	_, rest, _ := strings.Cut(string(text), "VmHWM:")
	_, _ = fmt.Sscan(rest, &peak)
	return peak / 1024
}
