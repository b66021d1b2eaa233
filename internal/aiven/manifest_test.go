package aiven

import (
	"bytes"
	"context"
	"crypto/rand"
	"crypto/rsa"
	"crypto/x509"
	"encoding/pem"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/cache"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/limit"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv/testaiven"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
)

var small = testlog.Log{Start: 7, Batches: 20, ValueSize: 500, Compressible: true}.Bytes()

func TestWhatCannotBeReadIsNamed(t *testing.T) {
	replace := func(old, with string) func([]byte) []byte {
		return func(text []byte) []byte { return bytes.Replace(text, []byte(old), []byte(with), 1) }
	}
	only := func(text string) func([]byte) []byte { return func([]byte) []byte { return []byte(text) } }
	for want, test := range map[string]struct {
		kind   errkind.Kind
		change func([]byte) []byte
	}{
		`has version "2" of Aiven's format`: {errkind.Precondition, only(`{"version":"2","chunkIndex":7}`)},
		"Iceberg mode":                      {errkind.Precondition, only("PFA1\x00\x01")},
		`"retired", which store.aiven.keys`: {errkind.Precondition, replace(testaiven.KeyID, "retired")},
		"larger than the limit":             {errkind.Precondition, replace("{", "{"+strings.Repeat(" ", 2*mib))},
		"it has no version":                 {errkind.DataLoss, replace(`"version"`, `"v"`)},
		"unexpected end of JSON":            {errkind.DataLoss, func(text []byte) []byte { return text[:100] }},
		"it describes another segment":      {errkind.DataLoss, replace(`"startOffset":7`, `"startOffset":6`)},
		`unknown type "other"`:              {errkind.DataLoss, replace(`"fixed"`, `"other"`)},
		"chunk 0 has 1000 bytes":            {errkind.DataLoss, replace(`Size":1028`, `Size":1027`)},
	} {
		r := newRig(t)
		w := r.write(testaiven.Format{ChunkBytes: 1000, Encrypted: true}, small)
		w.Edit(t, ".rsm-manifest", test.change)
		_, err := r.newCache(cache.Options{}).Open(t.Context(), w.SegmentID)
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, w.Path+".rsm-manifest")
		require.Equal(t, test.kind, errkind.KindOf(err), want)
	}
}

func TestAManifestThatLeavesBytesOutIsRefused(t *testing.T) {
	for _, suffix := range []string{".log", ".indexes"} {
		r := newRig(t)
		w := r.write(testaiven.Format{ChunkBytes: 1000}, small)
		w.Edit(t, suffix, func(content []byte) []byte { return append(content, 0) })
		_, err := r.newCache(cache.Options{}).Open(t.Context(), w.SegmentID)
		require.ErrorContains(t, err, w.Path+suffix)
		require.Equal(t, errkind.DataLoss, errkind.KindOf(err))
	}
}

func TestKeyFilesAreReadAsPeopleSaveThem(t *testing.T) {
	private, public := testaiven.KeyFiles(t)
	good, err := os.ReadFile(private)
	require.NoError(t, err)
	other, err := rsa.GenerateKey(rand.Reader, 2048)
	require.NoError(t, err)
	save := func(content string) string {
		path := filepath.Join(t.TempDir(), "my key.pem")
		require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
		return "store.aiven.keys=" + testaiven.KeyID + " = " + path
	}
	open := func(keys string) error {
		r := newRig(t, keys)
		w := r.write(testaiven.Format{ChunkBytes: 1000, Encrypted: true}, small)
		_, err := r.newCache(cache.Options{}).Open(t.Context(), w.SegmentID)
		return err
	}
	require.NoError(t, open(save("\ufeff"+strings.ReplaceAll(string(good), "\n", "\r\n"))))
	require.ErrorContains(t, open(save(string(pem.EncodeToMemory(&pem.Block{
		Type: "RSA PRIVATE KEY", Bytes: x509.MarshalPKCS1PrivateKey(other),
	})))), `the key "key:2024" in store.aiven.keys does not decrypt`)

	for keys, want := range map[string]string{
		"a=" + public:                   "want an RSA private key",
		"a=" + private + ".gone":        "no such file",
		"a=" + private + ",a=" + public: `the id "a" is given twice`,
	} {
		_, _, err := openSource(t, "store.aiven.url=file://"+t.TempDir()+"/", "store.aiven.keys="+keys)
		require.ErrorContains(t, err, want)
	}
}

func TestAWrongURLIsNamedAtStart(t *testing.T) {
	dir := t.TempDir()
	testaiven.Segment{Format: testaiven.Format{ChunkBytes: 1000}, Partition: orders, Log: small}.Write(t, dir+"/a/tiered/")
	for _, key := range []string{
		"b/db/orders/data/1.parquet", "b/db/orders/metadata/" + ids.NewID().String() + ".puffin", "c/data/1.parquet",
	} {
		require.NoError(t, os.MkdirAll(filepath.Dir(filepath.Join(dir, key)), 0o700))
		require.NoError(t, os.WriteFile(filepath.Join(dir, key), nil, 0o600))
	}
	check := func(path string) (bool, error) {
		source, _, err := openSource(t, "store.aiven.url=file://"+dir+path)
		if err != nil {
			return false, err
		}
		defer source.Close()
		return source.Check(t.Context())
	}
	for path, want := range map[string]string{
		"/a/tiered": `are under "file://` + dir + `/a/tiered/"`, "/a/": "give its key.prefix exactly",
		"/b/": "Iceberg mode", "/typo/": "no such file",
	} {
		_, err := check(path)
		require.ErrorContains(t, err, want)
		require.ErrorContains(t, err, "store.aiven.url")
	}
	require.NoDirExists(t, dir+"/typo")
	for path, wantEmpty := range map[string]bool{"/a/tiered/": false, "/c/": true} {
		empty, err := check(path)
		require.NoError(t, err)
		require.Equal(t, wantEmpty, empty)
	}
}

// FuzzManifest reads a real segment under a changed manifest. The result is an error or the segment's own bytes.
func FuzzManifest(f *testing.F) {
	prefix := f.TempDir() + "/"
	source, _, err := openSource(f, "store.aiven.url=file://"+prefix, testaiven.KeysSetting(f))
	require.NoError(f, err)
	var segments []testaiven.Written
	for _, name := range []string{"plain", "compressed", "encrypted", "compressed and encrypted"} {
		w := testaiven.Segment{Format: testaiven.Formats(3000)[name], Partition: orders, Log: small}.Write(f, prefix)
		text, err := os.ReadFile(w.Path + ".rsm-manifest")
		require.NoError(f, err)
		// Each of the fuzzer's processes writes segments of its own, so the id is filled in below.
		f.Add(uint8(len(segments)), bytes.ReplaceAll(text, []byte(w.ID.String()), []byte("$ID")))
		segments = append(segments, w)
	}
	f.Fuzz(func(t *testing.T, number uint8, text []byte) {
		w := segments[int(number)%len(segments)]
		s := &stored{location: location{source, w.SegmentID, 7}}
		s.unlock = sync.OnceValues(s.unwrap)
		m, err := parseManifest(bytes.ReplaceAll(text, []byte("$ID"), []byte(w.ID.String())), s)
		var reader *segment.Reader
		if err == nil {
			reader, err = segment.Open(nil, m, nil, new(limit.Quota))
		}
		if err == nil {
			err = reader.Verify(context.Background(), nil)
		}
		if err != nil {
			require.Contains(t, []errkind.Kind{errkind.DataLoss, errkind.Precondition}, errkind.KindOf(err), err)
			return
		}
		var log bytes.Buffer
		require.NoError(t, reader.CopyLog(context.Background(), &log, 0))
		require.True(t, bytes.HasPrefix(small, log.Bytes()))
	})
}

// FuzzChunkIndex checks that the chunks of an accepted index cover both the log and the object exactly.
func FuzzChunkIndex(f *testing.F) {
	f.Add([]byte{0, 0, 0, 1, 0, 0, 0, 40}, int32(100), int32(100), true)
	f.Add([]byte{0, 0, 0, 3, 0, 0, 0, 50, 1, 0, 9, 0, 0, 0, 40}, int32(100), int32(250), true)
	f.Add([]byte{0, 0, 0, 2, 0, 0, 0, 0, 4, 0, 1, 0, 0, 0, 0, 0, 40}, int32(mib), int32(mib+1), true)
	f.Add([]byte{0, 0, 0, 2, 0, 0, 0, 128, 1, 0, 0, 0, 0, 29}, int32(100), int32(101), false)
	f.Fuzz(func(t *testing.T, packed []byte, chunkBytes, fileBytes int32, compressed bool) {
		for _, frame := range [][]byte{packed, testaiven.Compress(packed)} {
			index := chunkIndex{
				Type: "variable", OriginalChunkSize: chunkBytes, OriginalFileSize: fileBytes, TransformedChunks: frame,
			}
			c, err := index.parse(compressed, sealBytes)
			if err != nil {
				continue
			}
			var storedSum, plainSum int64
			for i := range c.count {
				stored, plain := c.sizes(i)
				if stored <= sealBytes || stored > c.largest || plain < 1 || i == c.count/2 && c.position(i) != storedSum {
					t.Fatalf("chunk %d has %d bytes, stored in %d", i, plain, stored)
				}
				storedSum, plainSum = storedSum+stored, plainSum+plain
			}
			require.Equal(t, [2]int64{c.storedBytes, int64(fileBytes)}, [2]int64{storedSum, plainSum})
		}
	})
}

func TestAVariableChunkIndexOfEachWidth(t *testing.T) {
	for _, sizes := range [][]int{{77}, {60, 50, 40}, {50, 50, 9}, {50, 400, 9}, {50, 70_000, 9}, {50, 17 * mib, 9}} {
		index := chunkIndex{
			Type: "variable", OriginalChunkSize: 20 * mib, OriginalFileSize: int32(len(sizes) * 20 * mib),
			TransformedChunks: testaiven.PackSizes(sizes),
		}
		c, err := index.parse(true, 0)
		require.NoError(t, err)
		var got []int
		for i := range c.count {
			stored, _ := c.sizes(i)
			got = append(got, int(stored))
		}
		require.Equal(t, sizes, got)
	}
}
