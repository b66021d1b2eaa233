package partitiondir

import (
	"fmt"
	"os"
	"path/filepath"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
)

type files map[string][]byte

// writeDir writes a partition directory. It pads the offsets in the names.
func writeDir(t *testing.T, content files) string {
	dir := filepath.Join(t.TempDir(), "events-3")
	require.NoError(t, os.Mkdir(dir, 0o700))
	for name, data := range content {
		digits, suffix, _ := strings.Cut(name, ".")
		if base, err := strconv.ParseInt(digits, 10, 64); err == nil {
			name = kafkafile.Name(base, "."+suffix)
		}
		require.NoError(t, os.WriteFile(filepath.Join(dir, name), data, 0o600))
	}
	return dir
}

func offsets(first, last int64) []byte {
	return testlog.Log{Start: first, Batches: int(last - first + 1), ValueSize: 100}.Bytes()
}

func TestListFindsTheSegmentsThatKafkaWouldLoad(t *testing.T) {
	for name, c := range map[string]struct {
		files files
		want  string
	}{
		"plain":                 {files{"0.log": nil, "10.log": nil, "10.index": nil, "server.log": nil}, "0.log<10 10.log<0"},
		"deleted":               {files{"0.log.deleted": nil, "10.log": nil}, "10.log<0"},
		"still being cleaned":   {files{"0.log": nil, "0.log.cleaned": offsets(0, 12), "10.log": nil}, "0.log<10 10.log<0"},
		"swap beside the old":   {files{"0.log": nil, "5.log": nil, "0.log.swap": offsets(3, 7), "10.log": nil}, "0.log.swap<10 10.log<0"},
		"swap alone":            {files{"0.log.deleted": nil, "0.log.swap": offsets(3, 7), "10.log": nil}, "0.log.swap<10 10.log<0"},
		"swap that ends early":  {files{"0.log": nil, "5.log": nil, "0.log.swap": offsets(3, 4)}, "0.log.swap<5 5.log<0"},
		"empty swap":            {files{"0.log": nil, "0.log.swap": nil, "10.log": nil}, "0.log.swap<10 10.log<0"},
		"swap not yet complete": {files{"0.log": nil, "0.log.swap": offsets(3, 4), "0.index.cleaned": nil}, "0.log<0"},
	} {
		segments, err := List(Anywhere, writeDir(t, c.files))
		require.NoError(t, err, name)
		var got []string
		for _, s := range segments {
			_, suffix, _ := kafkafile.ParseName(filepath.Base(s.Path))
			got = append(got, fmt.Sprintf("%d%s<%d", s.BaseOffset, suffix, s.NextBaseOffset))
		}
		assert.Equal(t, c.want, strings.Join(got, " "), name)
	}
}

func TestListNamesASegmentThatItWouldMiss(t *testing.T) {
	dir := writeDir(t, files{"0.log": nil})
	require.NoError(t, os.WriteFile(filepath.Join(dir, "10.log"), offsets(10, 11), 0o600))
	_, err := List(Anywhere, dir)
	assert.ErrorContains(t, err, `10.log" is not named as a segment`)
}
