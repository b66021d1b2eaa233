package sidecar

import (
	"syscall"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
)

func TestADiskThatFilledUpDuringAnOutageIsFreedUnaided(t *testing.T) {
	t.Parallel()
	small := t.TempDir()
	if err := syscall.Mount("tmpfs", small, "tmpfs", 0, "size=16m"); err != nil {
		testenv.Skip(t, "the right to mount a small filesystem: "+err.Error())
	}
	t.Cleanup(func() { assert.NoError(t, syscall.Unmount(small, syscall.MNT_DETACH)) })
	r := newRig(t, "data.dir="+small, "log.segment.bytes=1MiB")
	r.produce("t", sized(0, 0.25))
	r.steps.fail(errOutage, func(s step) bool { return s.op != "metadata" })
	end := int64(4)
	for ; r.tryProduce("t", sized(end, 0.25)) == nil; end += 4 {
		require.Less(t, end, int64(16*16))
	}
	requireCode(t, codes.ResourceExhausted, r.tryProduce("t", sized(end, 0.25)), "full")
	for r.tryProduce("t", testlog.Log{Start: end, Batches: 1, ValueSize: 2000}) == nil {
		end++
	}
	r.requireRecords("t", 0, end-20, end)
	r.steps.set(nil)
	r.eventually(func(t *assert.CollectT) { assert.NoError(t, r.tryProduce("t", sized(end, 0.25))) })
	r.requireRecords("t", 0, 0, end+4)
}
