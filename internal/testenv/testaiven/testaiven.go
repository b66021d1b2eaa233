// Package testaiven writes segments as Aiven's plugin does, for tests that run without a JVM. The test with the
// real plugin is in integration/kafka.
package testaiven

import (
	"bytes"
	"crypto/aes"
	"crypto/cipher"
	"crypto/rand"
	"crypto/rsa"
	"crypto/sha3"
	"crypto/x509"
	"encoding/base64"
	"encoding/binary"
	"encoding/json"
	"encoding/pem"
	"fmt"
	"os"
	"path/filepath"
	"slices"
	"sync"
	"testing"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/localog/batch"
)

// KeyID is the id of the key under which segments are encrypted.
const KeyID = "key:2024"

var (
	be      = binary.BigEndian
	rsaKey  = sync.OnceValue(func() *rsa.PrivateKey { return must(rsa.GenerateKey(rand.Reader, 2048)) })
	encoder = sync.OnceValue(func() *zstd.Encoder {
		return must(zstd.NewWriter(nil, zstd.WithWindowSize(2<<20), zstd.WithEncoderCRC(false),
			zstd.WithEncoderConcurrency(1), zstd.WithEncoderLevel(zstd.SpeedFastest)))
	})
)

func must[T any](value T, err error) T {
	if err != nil {
		panic(err)
	}
	return value
}

// KeyFiles writes the key pair in the form that the plugin reads.
func KeyFiles(t testing.TB) (private, public string) {
	write := func(kind string, der []byte) string {
		path := filepath.Join(t.TempDir(), "key.pem")
		require.NoError(t, os.WriteFile(path, pem.EncodeToMemory(&pem.Block{Type: kind, Bytes: der}), 0o600))
		return path
	}
	return write("PRIVATE KEY", must(x509.MarshalPKCS8PrivateKey(rsaKey()))),
		write("PUBLIC KEY", must(x509.MarshalPKIXPublicKey(&rsaKey().PublicKey)))
}

// KeysSetting returns store.aiven.keys with that key.
func KeysSetting(t testing.TB) string {
	private, _ := KeyFiles(t)
	return "store.aiven.keys=" + KeyID + "=" + private
}

// Format is the plugin's settings.
type Format struct {
	ChunkBytes            int
	Compressed, Encrypted bool
}

// Formats returns each combination of compression and encryption, by name.
func Formats(chunkBytes int) map[string]Format {
	return map[string]Format{
		"plain": {chunkBytes, false, false}, "compressed": {chunkBytes, true, false},
		"encrypted": {chunkBytes, false, true}, "compressed and encrypted": {chunkBytes, true, true},
	}
}

// Segment is a segment to write. Its offsets, epochs and indexes follow from its batches.
type Segment struct {
	Format
	ids.Partition
	Log []byte
	// StartOffset and EndOffset are needed only if there is no batch.
	StartOffset, EndOffset int64
	// Earlier has the epochs in the leader-epoch checkpoint that come before the segment's own.
	Earlier ids.History
	// Aborts is the transaction index, if there is one.
	Aborts []byte
}

// Written is a segment in a directory.
type Written struct {
	ids.SegmentID
	// Path lacks the suffix of each object.
	Path string
	// Indexes are plain, by their names in the manifest.
	Indexes map[string][]byte
}

type object = map[string]any

// Write stores the segment under prefix, which is a directory followed by key.prefix.
func (s Segment) Write(t testing.TB, prefix string) Written {
	w := Written{SegmentID: ids.SegmentID{Partition: s.Partition, ID: ids.NewID()}}
	metadata := s.scan(t, &w)
	manifest := object{"version": "1", "compression": s.Compressed, "remoteLogSegmentMetadata": metadata, "later": 1}
	seal := func(plain []byte) []byte { return plain }
	if s.Encrypted {
		key, aad := []byte(rand.Text() + "123456")[:32], []byte(rand.Text())
		wrapped := must(rsa.EncryptOAEP(sha3.New512(), rand.Reader, &rsaKey().PublicKey, key, nil))
		manifest["encryption"] = object{"dataKey": KeyID + ":" + base64.StdEncoding.EncodeToString(wrapped), "aad": aad}
		gcm := must(cipher.NewGCM(must(aes.NewCipher(key))))
		seal = func(plain []byte) []byte {
			nonce := []byte(rand.Text()[:12])
			return gcm.Seal(nonce, nonce, plain, aad)
		}
	}
	var log, indexes []byte
	var sizes []int
	for chunk := range slices.Chunk(s.Log, s.ChunkBytes) {
		if s.Compressed {
			chunk = encoder().EncodeAll(chunk, nil)
		}
		chunk = seal(chunk)
		log, sizes = append(log, chunk...), append(sizes, len(chunk))
	}
	chunkIndex := object{"type": "fixed", "originalChunkSize": s.ChunkBytes, "originalFileSize": len(s.Log)}
	if s.Compressed {
		chunkIndex["type"], chunkIndex["transformedChunks"] = "variable", PackSizes(sizes)
	} else if len(sizes) > 0 {
		chunkIndex["transformedChunkSize"], chunkIndex["finalTransformedChunkSize"] = sizes[0], sizes[len(sizes)-1]
	}
	places := object{"transaction": nil}
	for _, name := range []string{"offset", "timestamp", "producerSnapshot", "leaderEpoch", "transaction"} {
		if index, ok := w.Indexes[name]; ok {
			if len(index) > 0 {
				index = seal(index)
			}
			places[name], indexes = object{"position": len(indexes), "size": len(index)}, append(indexes, index...)
		}
	}
	manifest["chunkIndex"], manifest["segmentIndexes"] = chunkIndex, places
	w.Path = fmt.Sprintf("%s%s-%s/%d/%020d-%s", prefix, s.Topic, s.TopicID, s.Number, metadata["startOffset"], w.ID)
	require.NoError(t, os.MkdirAll(filepath.Dir(w.Path), 0o700))
	require.NoError(t, os.WriteFile(w.Path+".log", log, 0o600))
	require.NoError(t, os.WriteFile(w.Path+".indexes", indexes, 0o600))
	require.NoError(t, os.WriteFile(w.Path+".rsm-manifest", must(json.Marshal(manifest)), 0o600))
	return w
}

// scan makes the indexes as Kafka does, and returns the segment's metadata.
func (s Segment) scan(t testing.TB, w *Written) object {
	var offsets, times []byte
	checkpoint, epochs := slices.Clone(s.Earlier), map[int32]int64{}
	maxTimestamp, indexed := int64(-1), 0
	for position := 0; position < len(s.Log); {
		h, err := batch.ParseHeader(s.Log[position:])
		require.NoError(t, err)
		if position == 0 {
			s.StartOffset = h.BaseOffset
		}
		if _, ok := epochs[h.LeaderEpoch]; !ok {
			epochs[h.LeaderEpoch] = h.BaseOffset
			checkpoint = append(checkpoint, ids.EpochStart{Epoch: h.LeaderEpoch, Offset: h.BaseOffset})
		}
		s.EndOffset, maxTimestamp = h.LastOffset(), max(maxTimestamp, h.MaxTimestamp)
		if position-indexed > 4096 {
			relative := uint32(h.LastOffset() - s.StartOffset)
			offsets, indexed = be.AppendUint32(be.AppendUint32(offsets, relative), uint32(position)), position
			times = be.AppendUint32(be.AppendUint64(times, uint64(maxTimestamp)), relative)
		}
		position += int(h.Size)
	}
	if len(epochs) == 0 {
		epochs[0] = s.StartOffset
	}
	w.Indexes = map[string][]byte{
		"offset": offsets, "timestamp": times, "producerSnapshot": nil, "leaderEpoch": kafkafile.FormatEpochs(checkpoint),
	}
	if s.Aborts != nil {
		w.Indexes["transaction"] = s.Aborts
	}
	return object{
		"remoteLogSegmentId": object{"id": w.ID, "topicIdPartition": object{
			"topicId": s.TopicID, "topicPartition": object{"topic": s.Topic, "partition": s.Number},
		}},
		"startOffset": s.StartOffset, "endOffset": s.EndOffset, "maxTimestampMs": maxTimestamp, "brokerId": 1,
		"eventTimestampMs": 1_800_000_000_000, "segmentLeaderEpochs": epochs,
	}
}

// PackSizes returns the transformedChunks of a variable chunk index.
func PackSizes(sizes []int) []byte {
	packed := be.AppendUint32(nil, uint32(len(sizes)))
	if len(sizes) > 1 {
		body := sizes[:len(sizes)-1]
		base := slices.Min(body)
		width := max(len(bytes.TrimLeft(be.AppendUint32(nil, uint32(slices.Max(body)-base)), "\x00")), 1)
		packed = append(be.AppendUint32(packed, uint32(base)), byte(width))
		for _, size := range body {
			packed = append(packed, be.AppendUint32(nil, uint32(size-base))[4-width:]...)
		}
	}
	if len(sizes) > 0 {
		packed = be.AppendUint32(packed, uint32(sizes[len(sizes)-1]))
	}
	return Compress(packed)
}

// Compress returns one zstd frame.
func Compress(plain []byte) []byte { return encoder().EncodeAll(plain, nil) }

// Edit changes one of the segment's objects, by its suffix.
func (w Written) Edit(t testing.TB, suffix string, change func([]byte) []byte) {
	content, err := os.ReadFile(w.Path + suffix)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(w.Path+suffix, change(content), 0o600))
}

// Flip changes one bit of an object.
func (w Written) Flip(t testing.TB, suffix string, position int) {
	w.Edit(t, suffix, func(content []byte) []byte { content[position] ^= 1; return content })
}

// EditManifest changes the manifest's JSON.
func (w Written) EditManifest(t testing.TB, change func(manifest map[string]any)) {
	w.Edit(t, ".rsm-manifest", func(text []byte) []byte {
		var manifest object
		require.NoError(t, json.Unmarshal(text, &manifest))
		change(manifest)
		return must(json.Marshal(manifest))
	})
}

// Files returns the content of every file under a directory, by path.
func Files(t testing.TB, dir string) map[string]string {
	files := map[string]string{}
	require.NoError(t, filepath.WalkDir(dir, func(path string, entry os.DirEntry, err error) error {
		if err != nil || entry.IsDir() {
			return err
		}
		content, err := os.ReadFile(path)
		files[path] = string(content)
		return err
	}))
	return files
}
