package dumplog

import (
	"bytes"
	"encoding/binary"
	"io"
	"os"
	"path/filepath"
	"regexp"
	"strings"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/localog/batch"
)

const (
	fixture = "../../localog/testdata/kafka"
	segment = "00000000000000000100"
)

// inFixture makes a copy of what Kafka wrote the working directory.
func inFixture(t *testing.T) (dir string) {
	dir = t.TempDir()
	require.NoError(t, os.CopyFS(dir, os.DirFS(fixture)))
	t.Chdir(dir)
	return dir
}

func edit(t *testing.T, path string, change func([]byte) []byte) {
	content, err := os.ReadFile(path)
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(path, change(content), 0o600))
}

func dump(t *testing.T, opts Options, paths ...string) (out, errOut string, err error) {
	var stdout, stderr bytes.Buffer
	err = Dump(t.Context(), &stdout, &stderr, paths, opts)
	return stdout.String(), stderr.String(), err
}

func TestOutputIsThatOfKafkasTool(t *testing.T) {
	want, err := os.ReadFile("testdata/kafka-4.4.0.txt")
	require.NoError(t, err)
	dir := inFixture(t)
	paths, _ := filepath.Glob("*")
	out, errOut, err := dump(t, Options{PrintData: true}, paths...)
	require.NoError(t, err)

	// The CRCs of messages inside an old compressed wrapper are checked and not shown.
	innerCRC := regexp.MustCompile(`(\| offset: (?:10[3-9]|11[015-9]|12[0-3]) .*) isValid: true crc: \d+`)
	require.Equal(t, innerCRC.ReplaceAllString(string(want), "$1"), out)
	require.Equal(t, "Non-consecutive offsets in "+dir+"/"+segment+".log\n  143 is followed by 149\n", errOut)
}

func TestFlagsChooseWhatIsPrinted(t *testing.T) {
	inFixture(t)
	for _, c := range []struct {
		opts     Options
		suffix   string
		lastLine string
	}{
		{Options{}, ".log", "position: 1808 LogAppendTime: 1700000000170 size: 110 magic: 2 compresscodec: none crc: 2910926593 isvalid: true"},
		{Options{DeepIteration: true}, ".log", "| offset: 151 LogAppendTime: 1700000000170 keySize: 4 valueSize: -1 sequence: -1 headerKeys: []"},
		{Options{PrintData: true, SkipRecordMetadata: true}, ".log", "\n| key: gone"},
		{Options{PrintData: true, Escape: strings.ToUpper}, ".log", "KEY: GONE"},
		{Options{MaxBytes: 200}, ".log", "position: 91 NoTimestampType: -1 size: 108 magic: 0 compresscodec: gzip crc: 2414299168 isvalid: true"},
		{Options{VerifyIndexOnly: true}, ".index", "Dumping " + segment + ".index"},
		{Options{IndexSanityCheck: true}, ".timeindex", "\n" + segment + ".timeindex passed sanity check."},
	} {
		out, _, err := dump(t, c.opts, segment+c.suffix)
		require.NoError(t, err)
		require.True(t, strings.HasSuffix(out, c.lastLine+"\n"), "%+v printed %s", c.opts, out)
	}
}

func TestWrongIndexEntriesAreReportedWithoutFailing(t *testing.T) {
	path := inFixture(t) + "/" + segment
	edit(t, path+".index", func(b []byte) []byte { b[11] ^= 1; return append(b, make([]byte, 800)...) })
	edit(t, path+".timeindex", func(b []byte) []byte { b[7] ^= 1; b[23]--; b[len(b)-7] = 0; return b })
	_, errOut, err := dump(t, Options{}, path+".index", path+".timeindex")
	require.NoError(t, err)
	require.Equal(t, strings.ReplaceAll(`Mismatches in :@.index
  Index offset: 116, log offset: 117
Found timestamp mismatch in :@.timeindex
  Index timestamp: 1700000000064, log timestamp: 1700000000065
  Index timestamp: 1699984992426, log timestamp: 1700000000170
The following indexed offsets are not found in :@.timeindex
Indexed offset: 122, found log offset: 123
Found out of order timestamp in :@.timeindex
  Index timestamp: 1699984992426, Previously indexed timestamp: 1700000000145
`, "@", path), errOut)

	_, _, err = dump(t, Options{IndexSanityCheck: true}, path+".timeindex")
	require.ErrorContains(t, err, "failed the sanity check")
}

func TestDamageInALogIsShown(t *testing.T) {
	inFixture(t)
	edit(t, segment+".log", func(b []byte) []byte { b[1050] ^= 1; return append(b, b[:20]...) })
	out, _, err := dump(t, Options{PrintData: true}, segment+".log")
	require.NoError(t, err)
	require.Contains(t, out, "crc: 3966791125 isvalid: false\nbaseOffset: 127")
	require.Contains(t, out, "Found 20 invalid bytes at the end of "+segment+".log\n")

	edit(t, segment+".log", func(b []byte) []byte { b[971+16] = 9; return b })
	out, errOut, err := dump(t, Options{}, segment+".log", "absent/0.log", "notes.txt", segment+".txnindex")
	require.ErrorContains(t, err, "at position 971: unknown magic 9")
	require.ErrorIs(t, err, os.ErrNotExist)
	require.Contains(t, out, "lastStableOffset: 143")
	require.Equal(t, "Ignoring unknown file notes.txt\n", errOut)
}

func TestWideIndexesPointPast4GiB(t *testing.T) {
	const position, offset = 5 << 30, 3 << 31
	t.Chdir(t.TempDir())
	b := batch.Encode(nil, []batch.Record{{Timestamp: 77}})
	binary.BigEndian.PutUint64(b, offset)
	log, err := os.Create(segment + ".log")
	require.NoError(t, err)
	defer log.Close()
	_, err = log.WriteAt(b, position)
	require.NoError(t, err)
	write := func(suffix, magic string, first, second uint64) {
		content := binary.BigEndian.AppendUint64([]byte(magic+"\x00\x00\x00\x01\x00\x00\x00\x10"), first)
		require.NoError(t, os.WriteFile(segment+suffix, binary.BigEndian.AppendUint64(content, second), 0o600))
	}
	write(".index64", "TIERCOIX", offset-100, position)
	write(".timeindex64", "TIERCTIX", 77, offset-100)

	out, errOut, err := dump(t, Options{}, segment+".index64", segment+".timeindex64")
	require.NoError(t, err)
	require.Empty(t, errOut)
	require.Contains(t, out, "offset: 6442450944 position: 5368709120\n")
	require.Contains(t, out, "timestamp: 77 offset: 6442450944\n")
}

func FuzzDump(f *testing.F) {
	suffixes := []string{".log", ".index", ".timeindex", ".txnindex", ".snapshot", ".index64", ".timeindex64"}
	paths, _ := filepath.Glob(fixture + "/*")
	for _, path := range paths {
		content, err := os.ReadFile(path)
		require.NoError(f, err)
		for kind := range suffixes {
			f.Add(uint8(kind), content)
		}
	}
	dir := f.TempDir()
	require.NoError(f, os.CopyFS(dir, os.DirFS(fixture)))
	f.Fuzz(func(t *testing.T, kind uint8, content []byte) {
		path := filepath.Join(dir, segment+suffixes[int(kind)%len(suffixes)])
		if kind == 0 {
			path = filepath.Join(dir, "0.log")
		}
		require.NoError(t, os.WriteFile(path, content, 0o600))
		if err := Dump(t.Context(), io.Discard, io.Discard, []string{path}, Options{PrintData: true}); err != nil {
			require.ErrorContains(t, err, dir, "an error names its file")
		}
	})
}
