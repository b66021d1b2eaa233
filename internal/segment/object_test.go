package segment

import (
	"bytes"
	"context"
	"encoding/binary"
	"errors"
	"fmt"
	"hash/crc32"
	"math/rand/v2"
	"slices"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
	"github.com/tiercel/tiercel/store/fs"
)

var errInjected = errors.New("injected")

// equalPartsBucket follows Cloudflare R2's rule: all parts but the last have one size, and the last is no larger.
type equalPartsBucket struct {
	store.Bucket
	mu sync.Mutex
	// sent names the parts that were uploaded, like "indexes/2".
	sent []string
	// failing is "complete", or the name of an object whose Put fails.
	failing string
}

func (b *equalPartsBucket) Put(ctx context.Context, r store.PutRequest) error {
	if r.Key == testID.Dir()+b.failing {
		return errInjected
	}
	return b.Bucket.Put(ctx, r)
}

func (b *equalPartsBucket) UploadPart(ctx context.Context, r store.UploadPartRequest) (store.Part, error) {
	b.mu.Lock()
	b.sent = append(b.sent, partName(strings.TrimPrefix(r.Upload.Key, testID.Dir()), r.Number))
	b.mu.Unlock()
	return b.Bucket.UploadPart(ctx, r)
}

func (b *equalPartsBucket) CompleteUpload(ctx context.Context, r store.CompleteUploadRequest) error {
	if b.failing == "complete" {
		return errInjected
	}
	parts, err := b.ListParts(ctx, store.ListPartsRequest{Upload: r.Upload})
	if err != nil {
		return err
	}
	for i, part := range parts[:len(r.Parts)] {
		if part.Size > parts[0].Size || part.Size < parts[0].Size && i < len(r.Parts)-1 {
			return fmt.Errorf("%w: all non-trailing parts must have the same length", store.ErrInvalidPart)
		}
	}
	return b.Bucket.CompleteUpload(ctx, r)
}

// multipartCopy is a copy whose data takes three parts, however it is encoded.
type multipartCopy struct {
	Uploader
	t       *testing.T
	bucket  *equalPartsBucket
	journal *memoryJournal
	log     []byte
	indexes []Index
}

// threeParts has a compressible stretch in each chunk, so that zstd gives blocks of odd sizes.
var threeParts = sync.OnceValue(func() (log []byte) {
	for offset := range int64(200) {
		log = append(log, testlog.Batch(offset, 0, 0, testlog.Value(0, offset, 64<<10, offset%10 == 0))...)
	}
	return log
})

func withEachEncoding(t *testing.T, test func(t *testing.T, newCopy func() *multipartCopy)) {
	keys := newKeyring(t)
	for name, up := range map[string]Uploader{
		"plain": {}, "zstd": {Compression: CompressionZstd}, "encrypted": {Keyring: keys},
		"zstd and encrypted": {Compression: CompressionZstd, Keyring: keys},
	} {
		t.Run(name, func(t *testing.T) {
			test(t, func() *multipartCopy {
				files, err := fs.Open(t.TempDir())
				require.NoError(t, err)
				bucket := &equalPartsBucket{Bucket: files}
				up.Bucket, up.Quota = bucket, new(limit.Quota)
				up.PartBytes, up.SpoolDir = store.MinPartBytes, t.TempDir()
				return &multipartCopy{Uploader: up, t: t, bucket: bucket, journal: &memoryJournal{}, log: threeParts()}
			})
		})
	}
}

// try makes one attempt, and reads the segment back if that succeeds.
func (c *multipartCopy) try(failing string) error {
	c.bucket.sent, c.bucket.failing = nil, failing
	src := &Source{
		Metadata: &pb.RemoteLogSegmentMetadata{
			RemoteLogSegmentId: testID.Proto(), SegmentSizeInBytes: int64(len(c.log)),
		},
		File: bytes.NewReader(c.log), Indexes: c.indexes,
	}
	if _, err := c.Upload(c.t.Context(), src, Attempt{Journal: c.journal, Sent: func(int64) {}}); err != nil {
		return err
	}
	r, err := open(c.bucket, c.Keyring)
	require.NoError(c.t, err)
	require.NoError(c.t, r.Verify(c.t.Context(), nil))
	var got bytes.Buffer
	require.NoError(c.t, r.CopyLog(c.t.Context(), &got, 0))
	require.True(c.t, bytes.Equal(c.log, got.Bytes()))
	return nil
}

func TestEveryPartButTheLastHasTheSameSize(t *testing.T) {
	index := make([]byte, 11<<20)
	_, _ = rand.NewChaCha8([32]byte{}).Read(index)
	withEachEncoding(t, func(t *testing.T, newCopy func() *multipartCopy) {
		c := newCopy()
		// The short index puts the blocks of the long one out of step with the parts.
		c.indexes = []Index{
			{pb.IndexType_INDEX_TYPE_PRODUCER_SNAPSHOT, InMemory(index[:1234])},
			{pb.IndexType_INDEX_TYPE_TRANSACTION, InMemory(index)},
		}
		require.NoError(t, c.try(""))
		require.Len(t, c.bucket.sent, 6)
	})
}

func TestAResumeSendsOnlyTheMissingParts(t *testing.T) {
	withEachEncoding(t, func(t *testing.T, newCopy func() *multipartCopy) {
		for _, missing := range [][]string{nil, {"segment.log/2"}, {"segment.log/1", "segment.log/3"}} {
			c := newCopy()
			require.ErrorIs(t, c.try("complete"), errInjected)
			for _, name := range missing {
				c.journal.Delete(name)
			}
			require.ErrorIs(t, c.try(ManifestName), errInjected)
			require.Equal(t, missing, c.bucket.sent)
			require.NoError(t, c.try(""))
			require.Empty(t, c.bucket.sent, "the finished object is compared, and not sent again")
		}
	})
}

// A newer zstd may compress the same chunk differently, which this imitates by changing the journal.
func TestAResumeStartsAgainIfASplitBlockComesOutDifferently(t *testing.T) {
	withEachEncoding(t, func(t *testing.T, newCopy func() *multipartCopy) {
		c := newCopy()
		if c.Compression == "" && c.Keyring == nil {
			return // The blocks of a plain log are never split.
		}
		require.ErrorIs(t, c.try("complete"), errInjected)
		journal := &progress{journal: c.journal}
		var first partRecord
		_, err := journal.get("segment.log/1", &first)
		require.NoError(t, err)
		if split := &first.Blocks[len(first.Blocks)-1]; c.Keyring != nil {
			split.Seal = split.Seal[:2*nonceBytes] + strings.Repeat("0", 2*tagBytes)
		} else {
			split.CRC32C++
		}
		require.NoError(t, journal.write("segment.log/1", first))
		require.ErrorIs(t, c.try(""), ErrAgain)
		require.Empty(t, c.bucket.sent)
		require.NoError(t, c.try(""))
	})
}

// sendAsVersion1 sends and journals the data's parts as version 1 of the journal did: each ends with a whole block.
func (c *multipartCopy) sendAsVersion1() (complete store.CompleteUploadRequest) {
	t := c.t
	size := &pb.RemoteLogSegmentMetadata{SegmentSizeInBytes: int64(len(c.log))}
	u := &upload{Uploader: c.Uploader, Attempt: Attempt{Journal: c.journal}, id: testID, src: &Source{Metadata: size}}
	require.NoError(t, u.loadPlan())
	u.progress.plan.Version = 1
	var err error
	complete.Upload, err = c.bucket.CreateUpload(t.Context(), store.CreateUploadRequest{Key: testID.Dir() + DataName})
	require.NoError(t, errors.Join(err, u.progress.write(planName, u.progress.plan)))
	require.NoError(t, u.progress.write(DataName, complete.Upload.ID))

	var record partRecord
	var body []byte
	var position int64
	chunks := slices.Collect(slices.Chunk(c.log, ChunkBytes))
	for i, chunk := range chunks {
		stored, block := u.codec.encode(DataName, position, chunk, NewBuffer())
		body, position = append(body, stored...), position+block.Size
		record.Blocks = append(record.Blocks, blockRecord{Block: block})
		record.Source = crc32.Update(record.Source, castagnoli, binary.BigEndian.AppendUint32(nil, checksum(chunk)))
		if int64(len(body)) < c.PartBytes && i < len(chunks)-1 {
			continue
		}
		part, err := c.bucket.UploadPart(t.Context(), store.UploadPartRequest{
			Upload: complete.Upload, Number: len(complete.Parts) + 1, Body: InMemory(body), CRC32C: checksum(body),
		})
		require.NoError(t, err)
		record.Number, record.ETag, record.Size, record.CRC32C = part.Number, part.ETag, part.Size, part.CRC32C
		require.NoError(t, u.progress.write(partName(DataName, part.Number), record))
		complete.Parts, record, body = append(complete.Parts, part), partRecord{}, nil
	}
	return complete
}

func TestAJournalOfVersion1IsResumed(t *testing.T) {
	withEachEncoding(t, func(t *testing.T, newCopy func() *multipartCopy) {
		unfinished := newCopy()
		unfinished.sendAsVersion1()
		require.NoError(t, unfinished.try(""))
		if unfinished.Compression == "" && unfinished.Keyring == nil {
			require.Empty(t, unfinished.bucket.sent)
		} else {
			require.Len(t, unfinished.bucket.sent, 3, "parts of unequal sizes are replaced")
			var written plan
			_, err := (&progress{journal: unfinished.journal}).get(planName, &written)
			require.NoError(t, err)
			require.Equal(t, 2, written.Version, "a release that knows only version 1 must not read the new records")
		}

		completed := newCopy()
		require.NoError(t, completed.bucket.Bucket.CompleteUpload(t.Context(), completed.sendAsVersion1()))
		require.NoError(t, completed.try(""))
		require.Empty(t, completed.bucket.sent)
	})
}
