package store_test

import (
	"bytes"
	"context"
	"errors"
	"fmt"
	"io"
	"math"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"

	"github.com/tiercel/tiercel/store"
)

// A check gets two handles on one empty place.
type check func(t *testing.T, b, other handle)

func runChecks(t *testing.T, s site, checks map[string]check) {
	for name, run := range checks {
		t.Run(name, func(t *testing.T) {
			open := s(t)
			run(t, handle{open(), t}, handle{open(), t})
		})
	}
}

func conformance(t *testing.T, s site) {
	runChecks(t, s, map[string]check{
		"objects": objects, "ranges": ranges, "listings": listings, "odd keys": oddKeys, "bad keys": badKeys,
		"bad bodies": badBodies, "put races": putRaces, "cancelled": cancelled,
		"multipart": multipart, "parts from a file": partsFromFile, "wrong parts": wrongParts, "abort": abort,
		"complete over an object": completeOverObject,
	})
}

func paging(t *testing.T, s site) {
	runChecks(t, s, map[string]check{"many keys": manyKeys, "many parts": manyParts, "many uploads": manyUploads})
}

func objects(t *testing.T, b, other handle) {
	b.lacks("a/b")
	for _, size := range []int64{0, 1, 1 << 20, 0} {
		data := random(1, size)
		b.put("a/b", data)
		other.holds("a/b", data)
	}
	b.lacks("a")
	b.lacks("a/b/c")

	req := putOf("a/b", []byte("whole"))
	_, _ = req.Body.Seek(2, io.SeekStart)
	require.NoError(t, b.Put(t.Context(), req))
	require.NoError(t, b.Delete(t.Context(), store.DeleteRequest{Key: "a"}))
	b.holds("a/b", []byte("whole"))

	for _, key := range []string{"a/b", "a/b", "never/there"} {
		require.NoError(t, other.Delete(t.Context(), store.DeleteRequest{Key: key}))
		b.lacks(key)
	}
	keys, _ := b.list("", false)
	require.Empty(t, keys)
}

func ranges(t *testing.T, b, _ handle) {
	b.put("ten", []byte("0123456789"))
	b.put("empty", nil)
	for r, want := range map[[2]int64]string{
		{0, 1}: "0", {0, 10}: "0123456789", {3, 4}: "3456", {9, 1}: "9", {1, 0}: "123456789", {9, 0}: "9",
	} {
		got, err := b.read("ten", r[0], r[1])
		require.NoError(t, err, r)
		require.Equal(t, want, string(got), r)
	}
	for _, r := range [][2]int64{{0, 11}, {9, 2}, {10, 1}, {10, 0}, {11, 0}, {1 << 32, 1}, {0, 1<<32 + 1}} {
		_, err := b.read("ten", r[0], r[1])
		require.ErrorIs(t, err, store.ErrRange, r)
	}
	for _, r := range [][2]int64{{-1, 1}, {0, -1}, {2, math.MaxInt64}} {
		_, err := b.read("ten", r[0], r[1])
		require.ErrorContains(t, err, "invalid range", r)
	}
	_, err := b.read("empty", 0, 1)
	require.ErrorIs(t, err, store.ErrRange)
	_, err = b.read("absent", 3, 4)
	require.ErrorIs(t, err, store.ErrNotFound)
}

func listings(t *testing.T, b, other handle) {
	// '-' and '.' sort before '/', and '0' after it.
	all := []string{"A", "a-1/x", "a.1", "a/b/c", "a/b/d", "a/e", "a0/x", "z"}
	for _, key := range slices.Backward(all) {
		b.put(key, []byte(key))
	}
	b.start("unfinished/segment")

	keys, prefixes := other.list("", false)
	require.Equal(t, all, keys)
	require.Empty(t, prefixes)
	keys, prefixes = other.list("", true)
	require.Equal(t, []string{"A", "a.1", "z"}, keys)
	require.Equal(t, []string{"a-1/", "a/", "a0/"}, prefixes)
	keys, prefixes = other.list("a/", true)
	require.Equal(t, []string{"a/e"}, keys)
	require.Equal(t, []string{"a/b/"}, prefixes)
	for _, prefix := range []string{"none/", "z/"} {
		keys, _ = other.list(prefix, false)
		require.Empty(t, keys)
	}

	page, err := other.List(t.Context(), store.ListRequest{Prefix: "a0/"})
	require.NoError(t, err)
	require.Len(t, page.Objects, 1)
	require.EqualValues(t, 4, page.Objects[0].Size)
	require.WithinDuration(t, time.Now(), page.Objects[0].Modified, 10*time.Minute)

	page, err = other.List(t.Context(), store.ListRequest{Prefix: "a/b/", Limit: 1})
	require.NoError(t, err)
	require.Len(t, page.Objects, 1)
	page, err = other.List(t.Context(), store.ListRequest{Prefix: "a/b/", Token: page.Next})
	require.NoError(t, err)
	require.Equal(t, "a/b/d", page.Objects[0].Key)

	for _, key := range all[3:5] {
		require.NoError(t, b.Delete(t.Context(), store.DeleteRequest{Key: key}))
	}
	keys, _ = other.list("a/b/", true)
	require.Empty(t, keys)
	// SeaweedFS goes on listing a prefix that has been emptied.
	if _, prefixes = other.list("a/", true); !onSeaweedFS(t) {
		require.Empty(t, prefixes)
	}
}

func oddKeys(t *testing.T, b, _ handle) {
	for i, name := range []string{"!probe", "a b", "a+b", "100%25", "a&b=c?d#e", "<x>", "żółć", "...", ".hidden", "-_~*'()"} {
		dir := fmt.Sprintf("%d/", i)
		key := dir + name + "/" + name
		b.put(key, []byte(name))
		b.holds(key, []byte(name))
		keys, _ := b.list(dir+name+"/", false)
		require.Equal(t, []string{key}, keys)
		_, prefixes := b.list(dir, true)
		require.Equal(t, []string{dir + name + "/"}, prefixes)
	}
}

func badKeys(t *testing.T, b, _ handle) {
	ctx := t.Context()
	for _, key := range []string{"", "/a", "a/", "a//b", "..", "../a", "a/../b", "./a", "a\x00", "a\x1b[0m", "\xff", string(bytes.Repeat([]byte("a"), 1025))} {
		require.ErrorContains(t, b.Put(ctx, putOf(key, nil)), "invalid key")
		require.ErrorContains(t, b.Delete(ctx, store.DeleteRequest{Key: key}), "invalid key")
		_, err := b.read(key, 0, 0)
		require.ErrorContains(t, err, "invalid key")
		_, err = b.CreateUpload(ctx, store.CreateUploadRequest{Key: key})
		require.ErrorContains(t, err, "invalid key")
		_, err = b.List(ctx, store.ListRequest{Prefix: key + "/"})
		require.ErrorContains(t, err, "invalid key")
	}
	b.put("kept", nil)
	require.Error(t, b.AbortUpload(ctx, store.AbortUploadRequest{Upload: store.Upload{Key: "kept"}}))
	b.holds("kept", nil)
}

type failingSource struct{}

var errSource = errors.New("the source disk failed")

func (failingSource) ReadAt([]byte, int64) (int, error) { return 0, errSource }

func badBodies(t *testing.T, b, _ handle) {
	data := random(2, 300<<10)
	short := filepath.Join(t.TempDir(), "short")
	require.NoError(t, os.WriteFile(short, data[:200<<10], 0o600))
	file, err := os.Open(short)
	require.NoError(t, err)
	defer file.Close()
	size, upload := int64(len(data)), b.start("upload")

	// A driver may check in another way once a first write has succeeded.
	for range 2 {
		for _, bad := range []struct {
			body *io.SectionReader
			want error
		}{
			{section(random(3, size)), store.ErrChecksum},
			{section(nil), store.ErrChecksum},
			{io.NewSectionReader(bytes.NewReader(data[:size-1]), 0, size), store.ErrChecksum},
			{io.NewSectionReader(file, 0, size), store.ErrChecksum},
			{io.NewSectionReader(failingSource{}, 0, size), errSource},
		} {
			err := b.Put(t.Context(), store.PutRequest{Key: "bad", Body: bad.body, CRC32C: crc(data)})
			require.ErrorIs(t, err, bad.want)
			require.NotErrorIs(t, err, store.ErrUnavailable)
			b.lacks("bad")
			_, err = b.UploadPart(t.Context(), store.UploadPartRequest{Upload: upload, Number: 1, Body: bad.body, CRC32C: crc(data)})
			require.ErrorIs(t, err, bad.want)
		}
		b.put("good", data)
	}
}

func putRaces(t *testing.T, b, other handle) {
	rounds := 10
	if onSeaweedFS(t) {
		rounds = 1 // Its lock makes each loser wait for seconds.
	}
	for round := range rounds {
		key := fmt.Sprintf("race/%d/key", round)
		results := make([]error, 8)
		var writers sync.WaitGroup
		for i := range results {
			writers.Go(func() {
				req := putOf(key, random(byte(i), 4096))
				req.IfAbsent = true
				// S3 may turn a racing writer away with a conflict, to try again.
				results[i] = store.ErrUnavailable
				for try := 0; try < 10 && errors.Is(results[i], store.ErrUnavailable); try++ {
					results[i] = []handle{b, other}[i%2].Put(t.Context(), req)
				}
			})
		}
		writers.Wait()
		winner := slices.Index(results, nil)
		require.NotEqual(t, -1, winner, results)
		for i, err := range results {
			if i != winner {
				require.ErrorIs(t, err, store.ErrExists)
			}
		}
		b.holds(key, random(byte(winner), 4096))
	}
}

func cancelled(t *testing.T, b, _ handle) {
	b.put("key", random(4, 16<<20))
	ctx, cancel := context.WithCancel(t.Context())
	body, err := b.Get(ctx, store.GetRequest{Key: "key"})
	cancel()
	require.NoError(t, err)
	defer body.Close()
	_, err = io.ReadAll(body)
	require.ErrorIs(t, err, context.Canceled)

	require.ErrorIs(t, b.Put(ctx, putOf("new", nil)), context.Canceled)
	_, err = b.List(ctx, store.ListRequest{})
	require.ErrorIs(t, err, context.Canceled)
	require.NotErrorIs(t, err, store.ErrUnavailable)
	b.lacks("new")
}

func multipart(t *testing.T, b, other handle) {
	first, last := random(5, store.MinPartBytes), random(6, 1000)
	upload := b.start("dir/key")
	neighbour := b.start("dir/key2")
	replaced := b.part(upload, 3, []byte("replaced"))
	if onSeaweedFS(t) {
		// It lists both versions, and its times have whole seconds.
		time.Sleep(time.Until(replaced.Modified.Add(time.Second)))
	}
	third := b.part(upload, 3, last)
	parts := []store.Part{b.part(upload, 1, first), third}
	b.lacks("dir/key")

	// Another process finds the upload and finishes it.
	require.ElementsMatch(t, []string{upload.ID, neighbour.ID}, other.uploadIDs(""))
	found, err := other.ListUploads(t.Context(), store.ListUploadsRequest{Key: "dir/key"})
	require.NoError(t, err)
	require.Len(t, found, 1)
	require.Equal(t, []string{upload.Key, upload.ID}, []string{found[0].Key, found[0].ID})
	if !found[0].Started.IsZero() {
		require.WithinDuration(t, time.Now(), found[0].Started, 10*time.Minute)
	}
	listed, err := other.ListParts(t.Context(), store.ListPartsRequest{Upload: found[0]})
	require.NoError(t, err)
	require.Len(t, listed, 2)
	for i, got := range listed {
		require.WithinDuration(t, time.Now(), got.Modified, 10*time.Minute)
		want := parts[i]
		want.Modified = got.Modified
		if got.CRC32C == 0 {
			want.CRC32C = 0
		}
		require.Equal(t, want, got)
	}
	require.NoError(t, other.complete(found[0], parts...))

	b.holds("dir/key", slices.Concat(first, last))
	seam, err := b.read("dir/key", store.MinPartBytes-2, 4)
	require.NoError(t, err)
	require.Equal(t, slices.Concat(first[len(first)-2:], last[:2]), seam)
	require.Empty(t, b.uploadIDs("dir/key"))
	_, err = b.ListParts(t.Context(), store.ListPartsRequest{Upload: upload})
	require.ErrorIs(t, err, store.ErrNoUpload)
	require.NoError(t, b.AbortUpload(t.Context(), store.AbortUploadRequest{Upload: upload}))
	b.holds("dir/key", slices.Concat(first, last))
}

func partsFromFile(t *testing.T, b, _ handle) {
	// Past 4 GiB in a sparse file, so that no offset fits in 32 bits.
	const start = 1<<32 + 7
	data := random(7, 3*store.MinPartBytes-11)
	file, err := os.Create(filepath.Join(t.TempDir(), "segment"))
	require.NoError(t, err)
	defer file.Close()
	_, err = file.WriteAt(data, start)
	require.NoError(t, err)

	b.put("first", []byte("write"))
	upload, parts := b.start("key"), make([]store.Part, 3)
	var senders errgroup.Group
	for i, piece := range slices.Collect(slices.Chunk(data, int(store.MinPartBytes))) {
		senders.Go(func() (err error) {
			body := io.NewSectionReader(file, start+int64(i)*store.MinPartBytes, int64(len(piece)))
			parts[i], err = b.UploadPart(t.Context(), store.UploadPartRequest{Upload: upload, Number: i + 1, Body: body, CRC32C: crc(piece)})
			return err
		})
	}
	require.NoError(t, senders.Wait())
	require.NoError(t, b.complete(upload, parts...))
	b.holds("key", data)
	position, err := file.Seek(0, io.SeekCurrent)
	require.NoError(t, err)
	require.Zero(t, position)
}

func wrongParts(t *testing.T, b, _ handle) {
	upload := b.start("key")
	stale := b.part(upload, 1, []byte("old"))
	small, second := b.part(upload, 1, []byte("new")), b.part(upload, 2, []byte("two"))
	missing := second
	missing.Number = 3
	wrong := [][]store.Part{nil, {missing}, {small, second}, {second, small}}
	// SeaweedFS keeps a replaced part, and joins the version that the ETag names.
	if !onSeaweedFS(t) {
		wrong = append(wrong, []store.Part{stale})
	}
	for _, parts := range wrong {
		require.ErrorIs(t, b.complete(upload, parts...), store.ErrInvalidPart, parts)
		b.lacks("key")
	}
	for _, number := range []int{0, store.MaxParts + 1} {
		_, err := b.UploadPart(t.Context(), partOf(upload, number, nil))
		require.ErrorContains(t, err, "invalid part number")
	}
	require.NoError(t, b.complete(upload, small))
	b.holds("key", []byte("new"))

	if onSeaweedFS(t) {
		upload = b.start("other")
		stale = b.part(upload, 1, []byte("old"))
		b.part(upload, 1, []byte("new"))
		require.NoError(t, b.complete(upload, stale))
		b.holds("other", []byte("old"))
	}
}

func abort(t *testing.T, b, other handle) {
	upload := b.start("key")
	part := b.part(upload, 1, []byte("data"))
	for range 2 {
		require.NoError(t, other.AbortUpload(t.Context(), store.AbortUploadRequest{Upload: upload}))
	}
	require.Empty(t, b.uploadIDs("key"))
	_, err := b.UploadPart(t.Context(), partOf(upload, 2, []byte("late")))
	require.ErrorIs(t, err, store.ErrNoUpload)
	_, err = b.ListParts(t.Context(), store.ListPartsRequest{Upload: upload})
	require.ErrorIs(t, err, store.ErrNoUpload)
	require.ErrorIs(t, b.complete(upload, part), store.ErrNoUpload)
	b.lacks("key")
}

func completeOverObject(t *testing.T, b, other handle) {
	upload := b.start("key")
	part := b.part(upload, 1, []byte("second"))
	other.put("key", []byte("first"))
	require.ErrorIs(t, b.complete(upload, part), store.ErrExists)
	b.holds("key", []byte("first"))
	require.NoError(t, b.CompleteUpload(t.Context(), store.CompleteUploadRequest{Upload: upload, Parts: []store.Part{part}}))
	b.holds("key", []byte("second"))
}

const overOnePage = 1003

func repeat(t *testing.T, do func(i int) error) {
	var group errgroup.Group
	group.SetLimit(8)
	for i := range overOnePage {
		group.Go(func() error { return do(i) })
	}
	require.NoError(t, group.Wait())
}

func manyKeys(t *testing.T, b, _ handle) {
	wantKeys, wantPrefixes := make([]string, overOnePage), make([]string, overOnePage)
	repeat(t, func(i int) error {
		wantPrefixes[i] = fmt.Sprintf("p/%04d/", i)
		wantKeys[i] = wantPrefixes[i] + "a"
		return b.Put(t.Context(), putOf(wantKeys[i], []byte("x")))
	})
	// The first page then ends inside a directory.
	b.put("p/0999/b", nil)
	wantKeys = slices.Insert(wantKeys, 1000, "p/0999/b")
	keys, _ := b.list("", false)
	require.Equal(t, wantKeys, keys)
	_, prefixes := b.list("p/", true)
	require.Equal(t, wantPrefixes, prefixes)
}

func manyParts(t *testing.T, b, _ handle) {
	upload := b.start("key")
	repeat(t, func(i int) error {
		_, err := b.UploadPart(t.Context(), partOf(upload, i+1, []byte("x")))
		return err
	})
	parts, err := b.ListParts(t.Context(), store.ListPartsRequest{Upload: upload})
	require.NoError(t, err)
	require.Equal(t, overOnePage, len(parts))
	for i, part := range parts {
		require.Equal(t, i+1, part.Number)
	}
}

func manyUploads(t *testing.T, b, _ handle) {
	want := make([]string, overOnePage)
	repeat(t, func(i int) error {
		upload, err := b.CreateUpload(t.Context(), store.CreateUploadRequest{Key: "key"})
		want[i] = upload.ID
		return err
	})
	got := b.uploadIDs("key")
	require.Equal(t, len(want), len(got))
	require.ElementsMatch(t, want, got)
}
