package limit

import (
	"golang.org/x/sys/unix"
	"google.golang.org/grpc/mem"

	"github.com/tiercel/tiercel/internal/errkind"
)

// maxPooledBytes is the largest buffer that is used again.
const maxPooledBytes = 2 << 20

// requestBuffers has a size just over 1 MiB, for a batch of the default maximum size.
var requestBuffers = mem.NewTieredBufferPool(1<<10, 4<<10, 20<<10, 64<<10, 128<<10, 256<<10, 512<<10,
	1<<20+64<<10, maxPooledBytes)

// NewBuffer returns memory for a request. Nothing may use it after free is called.
//
// A large buffer comes straight from the kernel, and goes straight back. On Go's
// heap, several of them would lie unused until the next collection, which no budget controls.
func NewBuffer(size int64) (buffer []byte, free func(), err error) {
	if size <= maxPooledBytes {
		pooled := requestBuffers.Get(int(size))
		return *pooled, func() { requestBuffers.Put(pooled) }, nil
	}
	buffer, err = unix.Mmap(-1, 0, int(size), unix.PROT_READ|unix.PROT_WRITE, unix.MAP_ANON|unix.MAP_PRIVATE)
	if err != nil {
		return nil, nil, errkind.Exhausted.Errorf("allocating %d bytes for a request: %v", size, err)
	}
	return buffer, func() { _ = unix.Munmap(buffer) }, nil
}
