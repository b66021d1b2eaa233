package segment

import (
	"bytes"
	"context"
	"encoding/json"
	"io"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

// memoryBucket holds objects that are put whole.
type memoryBucket struct {
	store.Bucket
	objects map[string][]byte
}

func (b memoryBucket) Put(_ context.Context, r store.PutRequest) (err error) {
	b.objects[r.Key], err = io.ReadAll(r.Body)
	return err
}

func (b memoryBucket) Get(_ context.Context, r store.GetRequest) (io.ReadCloser, error) {
	object, ok := b.objects[r.Key]
	if !ok {
		return nil, store.ErrNotFound
	} else if r.Offset < 0 || r.Length < 0 || r.Offset+r.Length > int64(len(object)) {
		return nil, store.ErrRange
	}
	if object = object[r.Offset:]; r.Length > 0 {
		object = object[:r.Length]
	}
	return io.NopCloser(bytes.NewReader(object)), nil
}

func (b memoryBucket) List(context.Context, store.ListRequest) (listing store.Listing, _ error) {
	for key, object := range b.objects {
		listing.Objects = append(listing.Objects, store.Object{Key: key, Size: int64(len(object))})
	}
	return listing, nil
}

type memoryJournal struct{ sync.Map }

func (j *memoryJournal) Get(name string) ([]byte, error) {
	value, _ := j.Load(name)
	text, _ := value.([]byte)
	return text, nil
}
func (j *memoryJournal) Put(name string, value []byte) error { j.Store(name, value); return nil }
func (j *memoryJournal) Clear() error                        { j.Map.Clear(); return nil }

var testID = ids.SegmentID{Partition: ids.Partition{Topic: "t", TopicID: ids.ID{1}}, ID: ids.ID{2}}

func newKeyring(t testing.TB) *keyring.Keyring {
	path := filepath.Join(t.TempDir(), "keyring")
	require.NoError(t, keyring.Init(path))
	keys, err := keyring.Open(path)
	require.NoError(t, err)
	return keys
}

// stored uploads a log and one index to a bucket of its own, and opens it.
func stored(t require.TestingT, up Uploader, log, index []byte) (*Reader, memoryBucket) {
	bucket := memoryBucket{objects: map[string][]byte{}}
	up.Bucket, up.Quota, up.PartBytes, up.SpoolDir = bucket, new(limit.Quota), store.MinPartBytes, os.TempDir()
	src := &Source{
		Metadata: &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: testID.Proto(), SegmentSizeInBytes: int64(len(log))},
		File:     bytes.NewReader(log), Indexes: []Index{{pb.IndexType_INDEX_TYPE_TRANSACTION, InMemory(index)}},
	}
	_, err := up.Upload(context.Background(), src, Attempt{Journal: &memoryJournal{}, Sent: func(int64) {}})
	require.NoError(t, err)
	r, err := open(bucket, up.Keyring)
	require.NoError(t, err)
	return r, bucket
}

func open(bucket store.Bucket, keys *keyring.Keyring) (*Reader, error) {
	m, err := ReadManifest(context.Background(), bucket, testID)
	if err != nil {
		return nil, err
	}
	return Open(bucket, m, keys, new(limit.Quota))
}

func TestAnyLogComesBackAndEverySeekLandsWithinAChunk(t *testing.T) {
	keys := newKeyring(t)
	rapid.Check(t, func(t *rapid.T) {
		up := Uploader{
			ChunkBytes: rapid.Int64Range(batch.HeaderSize, 700).Draw(t, "chunk"), PageChunks: rapid.Int64Range(1, 5).Draw(t, "page"),
			Compression: rapid.SampledFrom([]string{CompressionNone, CompressionZstd}).Draw(t, "compression"),
			Keyring:     rapid.SampledFrom([]*keyring.Keyring{nil, keys}).Draw(t, "keyring"),
		}
		type placed struct{ position, offset, timestamp int64 }
		var log []byte
		var batches []placed
		offset := int64(0)
		for range rapid.IntRange(1, 20).Draw(t, "batches") {
			offset += rapid.Int64Range(1, 3).Draw(t, "gap")
			b := placed{int64(len(log)), offset, rapid.Int64Range(0, 30).Draw(t, "timestamp")}
			value := testlog.Value(0, offset, rapid.SampledFrom([]int{0, 50, 1500}).Draw(t, "size"), rapid.Bool().Draw(t, "compressible"))
			log, batches = append(log, testlog.Batch(offset, 0, b.timestamp, value)...), append(batches, b)
		}
		index := make([]byte, rapid.IntRange(0, 2000).Draw(t, "index"))
		r, _ := stored(t, up, log, index)
		ctx := context.Background()
		require.NoError(t, r.Verify(ctx, nil))
		var got bytes.Buffer
		require.NoError(t, r.CopyLog(ctx, &got, 0))
		require.Equal(t, log, got.Bytes())

		check := func(target Target, wanted func(placed) bool) {
			pages, err := r.ReadPages(ctx, r.PageFor(target), 1)
			require.NoError(t, err)
			from, isBatch := pages[0].Seek(target), false
			for _, b := range batches {
				if isBatch = isBatch || b.position == from; wanted(b) {
					require.True(t, isBatch, "the seek passed its target, or is not at a batch")
					require.Equal(t, from/r.ChunkBytes, b.position/r.ChunkBytes)
					return
				}
			}
		}
		for n := range offset + 1 {
			check(Offset(n), func(b placed) bool { return b.offset >= n })
			check(Timestamp(n), func(b placed) bool { return b.timestamp >= n })
		}
	})
}

func TestEveryFlippedByteIsNoticed(t *testing.T) {
	for _, up := range []Uploader{{}, {Compression: CompressionZstd, Keyring: newKeyring(t)}} {
		up.ChunkBytes, up.PageChunks = 200, 2
		_, bucket := stored(t, up, testlog.Log{Batches: 5, ValueSize: 80, Compressible: true}.Bytes(), []byte("index"))
		for key, object := range bucket.objects {
			for i := range object {
				object[i] ^= 1
				r, err := open(bucket, up.Keyring)
				if err == nil {
					err = r.Verify(t.Context(), nil)
				}
				require.True(t, errkind.DataLoss.Has(err), "byte %d of %s: %v", i, key, err)
				require.ErrorContains(t, err, key)
				object[i] ^= 1
			}
		}
	}
}

func TestEncryptedChunksAreBoundToTheirPlace(t *testing.T) {
	keys := newKeyring(t)
	wrapped, err := keys.NewKey(testID.Dir())
	require.NoError(t, err)
	c, err := newCodec(testID, Layout{Encryption: wrapped}, keys)
	require.NoError(t, err)
	sealed, block := c.encode(DataName, 100, []byte("chunk"), NewBuffer())
	again, _ := c.encode(DataName, 100, []byte("chunk"), NewBuffer())
	assert.NotEqual(t, sealed[:12], again[:12], "each encryption draws a nonce")

	decode := func(c codec, object string, b Block) error {
		buffer := NewBuffer()
		copy(buffer[:], sealed)
		return c.decode(object, b, buffer, 5)
	}
	require.NoError(t, decode(c, DataName, block))
	moved, otherSegment := block, c
	moved.Position++
	otherSegment.id.ID[0]++
	for _, err := range []error{decode(c, IndexesName, block), decode(c, DataName, moved), decode(otherSegment, DataName, block)} {
		assert.ErrorContains(t, err, "not encrypted for this place")
	}
	_, err = newCodec(otherSegment.id, Layout{Encryption: wrapped}, keys)
	assert.ErrorContains(t, err, "is not the one that encrypted")
}

func TestAnyPlanStaysWithinTheLimitsOfS3(t *testing.T) {
	check := func(t require.TestingT, size, want int64) {
		part := planPartBytes(size, want)
		worstStored := size + 28*ceilDiv(size, ChunkBytes)
		require.LessOrEqual(t, ceilDiv(worstStored, part), int64(store.MaxParts))
		require.GreaterOrEqual(t, part, store.MinPartBytes)
		require.LessOrEqual(t, part+BufferBytes, store.MaxPartBytes)
		require.Zero(t, part%ChunkBytes)
	}
	check(t, MaxBytes, store.MinPartBytes)
	check(t, MaxBytes, store.MaxPartBytes)
	rapid.Check(t, func(t *rapid.T) {
		check(t, rapid.Int64Range(1, MaxBytes).Draw(t, "size"), rapid.Int64Range(store.MinPartBytes, store.MaxPartBytes).Draw(t, "part"))
	})
}

func TestOnlyOurOwnKeysAreRecognised(t *testing.T) {
	dir := testID.Dir()
	for _, name := range []string{DataName, IndexesName, ManifestName, deletingName, uploadingName, CollectingPrefix + testID.ID.String()} {
		id, _, ok := ParseKey(dir + name)
		assert.True(t, ok && id == testID, name)
	}
	topicID, id := testID.TopicID.String(), testID.ID.String()
	for _, key := range []string{
		"", dir, dir + "notes.txt", dir + "collecting-x", dir + "deeper/indexes", "nested/" + dir + DataName,
		"t/" + topicID + "/00/" + id + "/indexes", "t/" + topicID + "/-1/" + id + "/indexes", "t/hosted/0/00000000000000000001.json",
	} {
		_, _, ok := ParseKey(key)
		assert.False(t, ok, key)
	}
}

// The fuzzer's manifests get a right checksum, or it would never get past that.
func FuzzManifest(f *testing.F) {
	r, bucket := stored(f, Uploader{ChunkBytes: 200, PageChunks: 2, Compression: CompressionZstd}, testlog.Log{Batches: 8, ValueSize: 80}.Bytes(), []byte("index"))
	seed, err := json.Marshal(r.Manifest)
	require.NoError(f, err)
	f.Add(seed)
	f.Fuzz(func(t *testing.T, content []byte) {
		text, err := Format.Encode(json.RawMessage(content))
		if err != nil {
			text = content
		}
		bucket.objects[testID.Dir()+ManifestName] = text
		if r, err := open(bucket, nil); err == nil {
			r.Metadata()
			_, _ = r.ReadPages(t.Context(), r.PageFor(Offset(3)), 2)
			if err := r.Verify(t.Context(), nil); err != nil {
				require.True(t, errkind.DataLoss.Has(err), err)
			}
		}
	})
}

func FuzzChunkTable(f *testing.F) {
	log := testlog.Log{Batches: 8, ValueSize: 80}.Bytes()
	r, bucket := stored(f, Uploader{ChunkBytes: 200}, log, nil)
	f.Add(bucket.objects[testID.Dir()+IndexesName])
	f.Fuzz(func(t *testing.T, page []byte) {
		if len(page) == 0 || len(page) > BufferBytes {
			return
		}
		bucket.objects[testID.Dir()+IndexesName] = page
		r.Pages[0].Size, r.Pages[0].CRC32C = int64(len(page)), checksum(page)
		if pages, err := r.ReadPages(t.Context(), 0, 1); err == nil {
			require.LessOrEqual(t, uint64(pages[0].Seek(Offset(4))), uint64(len(log)))
		}
		if err := r.Verify(t.Context(), nil); err != nil {
			require.True(t, errkind.DataLoss.Has(err), err)
		}
	})
}
