package storeclient

import (
	"context"
	"fmt"
	"io"
	"os"
	"path/filepath"
	"testing"
	"testing/synctest"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/storeclient/progress"
	"github.com/tiercel/tiercel/store"
)

func onFiles(t *testing.T, options Options) *rig {
	options.URL = "file://" + t.TempDir()
	r := &rig{t: t, options: options}
	r.reopen()
	return r
}

// slow takes its time over writes, on the clock of a synctest bubble.
type slow struct {
	store.Bucket
	steps int
	step  time.Duration
}

func (s slow) Put(ctx context.Context, _ store.PutRequest) error {
	for range s.steps {
		select {
		case <-ctx.Done():
			return ctx.Err()
		case <-time.After(s.step):
			progress.Reporter(ctx)()
		}
	}
	return nil
}

func (s slow) CompleteUpload(ctx context.Context, _ store.CompleteUploadRequest) error {
	return s.Put(ctx, store.PutRequest{})
}

func TestOnlyLackOfProgressIsAStall(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		ctx := t.Context()
		require.NoError(t, Wrap(slow{steps: 1000, step: 29 * time.Second}, Options{}).Put(ctx, store.PutRequest{}))

		silent := Wrap(slow{steps: 1, step: 10 * time.Minute}, Options{})
		started := time.Now()
		require.ErrorIs(t, silent.Put(ctx, store.PutRequest{}), store.ErrUnavailable)
		require.InDelta(t, 60, time.Since(started).Seconds(), 1)

		require.NoError(t, silent.CompleteUpload(ctx, store.CompleteUploadRequest{Parts: []store.Part{{Size: 100 << 30}}}))
		require.ErrorIs(t, silent.CompleteUpload(ctx, store.CompleteUploadRequest{Parts: []store.Part{{Size: 1}}}), store.ErrUnavailable)

		impatient, cancel := context.WithTimeout(ctx, time.Second)
		defer cancel()
		err := silent.Put(impatient, store.PutRequest{})
		require.ErrorIs(t, err, context.DeadlineExceeded)
		require.NotErrorIs(t, err, store.ErrUnavailable)
	})
}

func TestSlowReaderIsNoStallAndIsNotTimed(t *testing.T) {
	synctest.Test(t, func(t *testing.T) {
		var seen []string
		r := onFiles(t, Options{Observe: func(operation string, bytes int64, took time.Duration, err error) {
			seen = append(seen, fmt.Sprintln(operation, bytes, took, err != nil))
		}})
		require.NoError(t, r.put("key", []byte("abc")))
		require.Error(t, r.put("key", []byte("abc")))
		body, err := r.Get(t.Context(), store.GetRequest{Key: "key"})
		require.NoError(t, err)
		for range 3 {
			time.Sleep(time.Hour)
			_, err = io.ReadFull(body, make([]byte, 1))
			require.NoError(t, err)
		}
		require.NoError(t, body.Close())
		require.Equal(t, []string{"put 3 0s false\n", "put 0 0s true\n", "get 3 0s false\n"}, seen)
	})
}

func TestReadOnlySendsNoWrite(t *testing.T) {
	onEachDriver(t, func(t *testing.T, r *rig) {
		require.NoError(t, r.put("key", []byte("data")))
		complete := r.sendParts("other", []byte("data"))
		r.options.ReadOnly = true
		r.reopen()
		r.proxy.Reset()

		ctx := t.Context()
		body, crc := bodyOf(nil)
		_, createErr := r.CreateUpload(ctx, store.CreateUploadRequest{Key: "new"})
		_, partErr := r.UploadPart(ctx, store.UploadPartRequest{Upload: complete.Upload, Number: 1, Body: body, CRC32C: crc})
		for _, err := range []error{
			createErr, partErr, r.put("new", nil), r.CompleteUpload(ctx, complete),
			r.Delete(ctx, store.DeleteRequest{Key: "key"}), r.AbortUpload(ctx, store.AbortUploadRequest{Upload: complete.Upload}),
		} {
			require.ErrorIs(t, err, store.ErrReadOnly)
		}
		require.Zero(t, r.proxy.Total())
		_, err := r.check()
		require.NoError(t, err)
		require.Equal(t, r.proxy.Count("List").Requests+r.proxy.Count("Get").Requests, r.proxy.Total().Requests)
		r.reads([]byte("data"), "key", 0, 0)
	})
}

func TestReadOnlyCreatesNoDirectory(t *testing.T) {
	dir := t.TempDir()
	_, err := Open(t.Context(), Options{URL: "file://" + filepath.Join(dir, "missing"), ReadOnly: true})
	require.ErrorContains(t, err, "names no directory")
	r := &rig{t: t, options: Options{URL: "file://" + dir, ReadOnly: true}}
	r.reopen()
	_, err = r.check()
	require.NoError(t, err)
	entries, err := os.ReadDir(dir)
	require.NoError(t, err)
	require.Empty(t, entries)
}
