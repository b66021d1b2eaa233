package groups

import (
	"bytes"
	"encoding/binary"
	"encoding/hex"
	"errors"
	"hash/crc32"
	"math/rand/v2"
	"os"
	"strings"
	"syscall"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/durable"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/testenv/crashfs"
)

func (r *rig) content() []byte {
	info, err := r.disk.Stat(path)
	require.NoError(r.t, err)
	file, err := r.disk.Open(path, os.O_RDONLY)
	require.NoError(r.t, err)
	defer file.Close()
	content := make([]byte, info.Size())
	_, err = file.ReadAt(content, 0)
	require.NoError(r.t, err)
	return content
}

func diskWith(t *testing.T, content []byte) *crashfs.FS {
	disk := crashfs.New()
	require.NoError(t, durable.WriteFileIn(disk, path, content))
	return disk
}

// bulky returns about 80 KiB of offsets.
func bulky(offset int64) map[ids.Partition]Offset {
	offsets := map[ids.Partition]Offset{}
	for i := range int32(20) {
		offsets[partition("t", i)] = Offset{Offset: offset, Metadata: strings.Repeat("x", MaxCommitMetadataBytes)}
	}
	return offsets
}

func TestCommitsThatArriveDuringASyncShareTheNextAndAreHiddenUntilThen(t *testing.T) {
	inFakeTime(t, func(t *testing.T, r *rig) {
		require.NoError(t, r.Commit(fromOutside("g", at(1, t0))))
		syncs, resume := 0, make(chan struct{})
		r.disk.Before(func(op crashfs.Op) error {
			if op.Kind == "sync" {
				syncs++
				<-resume
			}
			return nil
		})
		outcomes := make(chan error, 100)
		for i := range int64(100) {
			go func() { outcomes <- r.Commit(fromOutside("g", at(i, t0, t1))) }()
			pass(0)
		}
		require.Empty(t, outcomes)
		require.Equal(t, at(1, t0), r.offsets("g"))
		close(resume)
		for range 100 {
			require.NoError(t, <-outcomes)
		}
		require.Equal(t, 2*2, syncs)
		r.restart()
		require.Equal(t, at(99, t0, t1), r.offsets("g"))
	})
}

func TestPowerLossAtAnyStepKeepsEveryAcknowledgedCommit(t *testing.T) {
	r, random := newRig(t), rand.New(rand.NewPCG(1, 1))
	require.NoError(t, r.Commit(fromOutside("idle", at(7, u0))))
	require.NoError(t, r.Commit(fromOutside("g", bulky(0))))
	var crashes []*crashfs.FS
	rewrites := 0
	r.disk.Before(func(op crashfs.Op) error {
		crashes = append(crashes, r.disk.PowerLoss(random.Float64(), random))
		if op.Kind == "rename" {
			rewrites++
		}
		if random.IntN(25) == 0 {
			return syscall.EIO
		}
		return nil
	})
	var acknowledged int64
	for offset := int64(1); offset < 40; offset++ {
		err := r.Commit(fromOutside("g", bulky(offset)))
		for _, disk := range crashes {
			after := &rig{t: t, disk: disk}
			after.open()
			found := after.offsets("g")[t0].Offset
			require.GreaterOrEqual(t, found, acknowledged)
			require.Equal(t, bulky(found), after.offsets("g"))
			require.Equal(t, at(7, u0), after.offsets("idle"))
			require.NoError(t, after.Close())
		}
		crashes = nil
		if err == nil {
			acknowledged = offset
		}
	}
	require.Greater(t, rewrites, 1)
}

func TestTheFileDoesNotGrowWithTheNumberOfCommits(t *testing.T) {
	r := newRig(t)
	for offset := range int64(50) {
		require.NoError(t, r.Commit(fromOutside("g", bulky(offset))))
		require.Less(t, len(r.content()), 3<<19)
	}
	r.restart()
	require.Equal(t, bulky(49), r.offsets("g"))
}

func TestAFullDiskFailsACommitAndLosesNothing(t *testing.T) {
	r := newRig(t)
	require.NoError(t, r.Commit(fromOutside("g", at(1, t0))))
	r.disk.SetFree(10)
	for range 2 {
		require.ErrorIs(t, r.Commit(fromOutside("g", bulky(2))), syscall.ENOSPC)
		_, failure := r.LastFailure()
		require.ErrorIs(t, failure, syscall.ENOSPC)
		require.EqualValues(t, 1, r.Stats().FailedCommits)
		require.Equal(t, at(1, t0), r.offsets("g"))
		r.restart()
	}
	require.Error(t, r.Commit(fromOutside("g", bulky(2))))
	r.disk.SetFree(1 << 20)
	require.NoError(t, r.Commit(fromOutside("g", bulky(3))))
	r.restart()
	require.Equal(t, bulky(3), r.offsets("g"))
}

func TestEveryFlippedBitAndEveryCutIsAnError(t *testing.T) {
	r := newRig(t)
	require.NoError(t, r.Commit(fromOutside("g", at(1, t0))))
	require.NoError(t, r.Commit(fromOutside("g", at(2, t0))))
	whole := r.content()
	requireRefused := func(content []byte) {
		disk := diskWith(t, content)
		disk.Before(func(op crashfs.Op) error { t.Errorf("changed a damaged file: %v", op); return nil })
		_, err := open(disk)
		require.ErrorIs(t, err, ErrDamaged)
		require.ErrorContains(t, err, path)
	}
	for position := range whole {
		requireRefused(whole[:position])
		for bit := range 8 {
			flipped := bytes.Clone(whole)
			flipped[position] ^= 1 << bit
			requireRefused(flipped)
		}
	}
}

func TestTheDocumentedLayoutIsReadAndANewerVersionIsRefused(t *testing.T) {
	const topic = "0001 74 00000000000000000000000000000009"
	changes, err := hex.DecodeString(strings.Join(strings.Fields(`
		0001 68 01 0000 0000000000000000 00000000 00000000
		0001 67 01 0001 63 0000000000000008 00000002
		`+topic+` 00000003 0000000000000005 ffffffff 0001 6d 0000000000000006 0000000000000007
		`+topic+` 00000004 0000000000000005 ffffffff 0000 0000000000000006 0000000000000000
		00000001 `+topic+` 00000004
		0001 68 00`), ""))
	require.NoError(t, err)
	diskOfVersion := func(version byte) *crashfs.FS {
		b := binary.BigEndian.AppendUint64([]byte{'T', 'C', 'G', 'O', 0, 0, 0, version}, uint64(24+len(changes)))
		b = binary.BigEndian.AppendUint32(b, crc32.Checksum(changes, crc32.MakeTable(crc32.Castagnoli)))
		b = binary.BigEndian.AppendUint32(b, crc32.Checksum(b, crc32.MakeTable(crc32.Castagnoli)))
		return diskWith(t, append(append(b, changes...), "unfinished"...))
	}
	c, err := open(diskOfVersion(1))
	require.NoError(t, err)
	defer c.Close()
	require.Equal(t, []change{{
		group: "g", record: groupRecord{"c", 8},
		put: map[ids.Partition]storedOffset{{Topic: "t", TopicID: ids.ID{15: 9}, Number: 3}: {Offset{5, -1, "m"}, 6, 7}},
	}}, c.snapshot())

	_, err = open(diskOfVersion(2))
	require.ErrorContains(t, err, "it has version 2")
}

func TestBytesThatAFailedWriteMayHaveTakenIntoUseAreNotOverwritten(t *testing.T) {
	r := newRig(t)
	require.NoError(t, r.Commit(fromOutside("g", at(1, t0))))
	var crashes []*crashfs.FS
	syncs := 0
	r.disk.Before(func(op crashfs.Op) error {
		crashes = append(crashes, r.disk.PowerLoss(1, rand.New(rand.NewPCG(1, 1))))
		if op.Kind == "sync" {
			syncs++
		}
		if op.Kind == "sync" && syncs == 2 {
			// The header reaches the disk, and yet its sync reports an error.
			file, err := r.disk.Open(path, os.O_RDWR)
			return errors.Join(err, file.Sync(), file.Close(), syscall.EIO)
		}
		return nil
	})
	require.ErrorIs(t, r.Commit(fromOutside("g", at(2, t0))), syscall.EIO)
	require.NoError(t, r.Commit(fromOutside("g", at(3, t0))))
	for _, disk := range crashes {
		after, err := open(disk)
		require.NoError(t, err)
		require.NoError(t, after.Close())
	}
}
