package partitiondir

import (
	"os"

	"golang.org/x/sys/unix"
)

// adviseOnePass asks for read-ahead, and that the pages read do not push out
// those that the broker uses.
func adviseOnePass(file *os.File) {
	_ = unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_SEQUENTIAL)
	_ = unix.Fadvise(int(file.Fd()), 0, 0, unix.FADV_NOREUSE)
}
