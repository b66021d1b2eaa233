package testenv

import (
	"fmt"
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
