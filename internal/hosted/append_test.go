package hosted

import (
	"testing"
	"time"

	"github.com/stretchr/testify/assert"

	"github.com/tiercel/tiercel/internal/vfs"
)

// measuredDisk is a disk of 1 TiB that counts how often it is asked for its free space.
type measuredDisk struct {
	vfs.FS
	free, asked int64
}

func (d *measuredDisk) Space(string) (total, free int64, _ error) {
	d.asked++
	return 1 << 40, d.free, nil
}

func TestOnlyARoomyDiskIsNotMeasuredForEveryAppend(t *testing.T) {
	r := newRig(t)
	r.append(t0, "first")
	disk, l := &measuredDisk{FS: r.files, free: roomyBytes}, r.find(t0)
	r.files = disk
	l.roomyUntil.Store(nil)
	r.append(t0, "a", "b")
	r.append(t0, "c")
	assert.Nil(t, l.roomyUntil.Load())

	disk.free++
	r.append(t0, "d")
	assert.WithinDuration(t, time.Now(), *l.roomyUntil.Load(), time.Minute)
	disk.free, disk.asked = 0, 0
	l.roomyUntil.Store(new(time.Now().Add(time.Hour)))
	r.append(t0, "e")
	assert.Zero(t, disk.asked)

	l.roomyUntil.Store(new(time.Now()))
	assert.ErrorContains(t, r.tryAppend(t0, "f"), "is full")
}
