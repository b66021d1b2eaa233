package tail

import (
	"bytes"
	"context"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/fs"
)

var testLog = Log{Topic: "t", TopicID: ids.HashID(nil)}

// rig is one process's view of a journal in a file store.
type rig struct {
	*Journal
	t   *testing.T
	dir string
	// beforePut, if set, is called once.
	beforePut func()
}

func newRig(t *testing.T) *rig {
	t.Parallel()
	return (&rig{t: t, dir: t.TempDir(), Journal: &Journal{ID: ids.NewID()}}).other()
}

func (r *rig) other() *rig {
	files, err := fs.Open(r.dir)
	require.NoError(r.t, err)
	n := &rig{t: r.t, dir: r.dir}
	n.Journal = Open(r.ID, Options{Bucket: hookedBucket{files, n}})
	return n
}

type hookedBucket struct {
	store.Bucket
	rig *rig
}

func (b hookedBucket) Put(ctx context.Context, request store.PutRequest) error {
	if act := b.rig.beforePut; act != nil {
		b.rig.beforePut = nil
		act()
	}
	return b.Bucket.Put(ctx, request)
}

func recordAt(offset int64) Batches {
	content := testlog.Log{Start: offset, Batches: 1}.Bytes()
	return Batches{Base: offset, Next: offset + 1, Size: int64(len(content)), Reader: bytes.NewReader(content)}
}

// append reports whether the record went into an entry, which it does not once its log is fenced.
func (r *rig) append(offset int64) (written bool) {
	require.NoError(r.t, r.Append(r.t.Context(), func(d *Draft) (err error) {
		if written = !r.Fenced(testLog); written {
			_, err = d.AddBatches(testLog, recordAt(offset))
		}
		return err
	}))
	return written
}

// read returns what a new process gets of the log.
func (r *rig) read(from int64) ([]byte, error) {
	var batches bytes.Buffer
	reader, ctx := r.other().NewReader(), r.t.Context()
	if err := reader.Load(ctx); err != nil {
		return nil, err
	}
	segments, err := reader.Tail(ctx, testLog, from)
	for i := 0; i < len(segments) && err == nil; i++ {
		_, err = reader.Copy(ctx, &batches, segments[i])
	}
	if err == nil {
		err = reader.Damage()
	}
	return batches.Bytes(), err
}

func TestAFenceInATrimmedNumberDoesNotCount(t *testing.T) {
	owner := newRig(t)
	owner.append(0)
	adopter := owner.other()
	adopter.beforePut = func() {
		owner.append(1)
		owner.append(2)
		require.NoError(t, owner.Trim(t.Context(), map[Log]int64{testLog: 2}))
	}
	require.NoError(t, adopter.Fence(t.Context(), []Log{testLog}))
	assert.EqualValues(t, 3, adopter.Extent(testLog, 2).Stored)
	assert.False(t, owner.append(3), "the owner must meet a fence")
}

func TestAPausedWriterFindsItsNumberTaken(t *testing.T) {
	paused := newRig(t)
	paused.append(0)
	restored := paused.other()
	restored.append(1)
	restored.append(2)
	require.NoError(t, restored.Trim(t.Context(), map[Log]int64{testLog: 2}))
	before := paused.OthersWrote()
	require.NoError(t, paused.Refresh(t.Context()))
	assert.Greater(t, paused.OthersWrote(), before)
}

func TestAPieceCountsOnlyOnceAnEntryNamesIt(t *testing.T) {
	r := newRig(t)
	named, err := r.PutPiece(t.Context(), testLog, recordAt(0))
	require.NoError(t, err)
	require.NoError(t, r.Append(t.Context(), func(d *Draft) error { d.AddRun(testLog, named); return nil }))
	_, err = r.PutPiece(t.Context(), testLog, recordAt(1))
	require.NoError(t, err)
	batches, err := r.read(0)
	require.NoError(t, err)
	assert.Equal(t, testlog.Log{Batches: 1}.Bytes(), batches)
}

func TestEveryDamagedByteIsNoticed(t *testing.T) {
	r := newRig(t)
	r.append(0)
	path := filepath.Join(r.dir, r.key(r.newest.number))
	sound, err := os.ReadFile(path)
	require.NoError(t, err)
	for i := range sound {
		content := bytes.Clone(sound)
		content[i] ^= 2
		require.NoError(t, os.WriteFile(path, content, 0o600))
		_, err := r.read(0)
		if versionAt := len(sound) - 8; i >= versionAt && i < versionAt+4 {
			require.ErrorContains(t, err, "upgrade Tiercel")
		} else {
			require.True(t, errkind.DataLoss.Has(err), "byte %d: %v", i, err)
		}
	}
}
