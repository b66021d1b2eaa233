package index

import (
	"bytes"
	"math"
	"sort"
	"testing"

	"github.com/stretchr/testify/require"
	"pgregory.net/rapid"

	"github.com/tiercel/tiercel/internal/testenv/crashfs"
	"github.com/tiercel/tiercel/localog/internal/files"
)

func TestFloorAgreesWithABinarySearchHoweverEntriesAreSpread(t *testing.T) {
	rapid.Check(t, func(t *rapid.T) {
		const base = 1 << 40
		x := New(files.NewPool(crashfs.New(), 1), "/0", base, Format{Wide: true})
		var entries []Entry
		last := Entry{Key: base}
		for range rapid.IntRange(0, 6).Draw(t, "runs") {
			keyStep, valueStep := rapid.Int64Range(1, 1<<30).Draw(t, "key step"), rapid.Int64Range(1, 1<<30).Draw(t, "value step")
			for range rapid.IntRange(1, 700).Draw(t, "length") {
				last = Entry{last.Key + keyStep, last.Value + valueStep}
				entries = append(entries, last)
				x.Add(last)
			}
			require.NoError(t, x.Spill(100))
		}
		for range 20 {
			q := Query{ByValue: rapid.Bool().Draw(t, "by value"), Low: rapid.Int64().Draw(t, "low"), High: rapid.Int64().Draw(t, "high")}
			if len(entries) > 0 {
				q.Target = q.column(rapid.SampledFrom(entries).Draw(t, "near")) + rapid.Int64Range(-1, 1).Draw(t, "by")
			}
			want := sort.Search(len(entries), func(i int) bool { return q.column(entries[i]) > q.Target }) - 1
			n, e, err := x.Floor(q)
			require.NoError(t, err)
			require.Equal(t, int64(want), n)
			if want >= 0 {
				require.Equal(t, entries[want], e)
			}
		}
	})
}

func TestConvertRefusesToNarrowWhatDoesNotFit(t *testing.T) {
	for _, e := range []Entry{{1, math.MaxInt32 + 1}, {math.MaxInt32 + 1, 1}} {
		fs := crashfs.New()
		x := New(files.NewPool(fs, 1), "/0", 0, Format{Wide: true})
		x.Add(e)
		_, err := x.Convert()
		require.ErrorContains(t, err, "does not fit")
		names, err := fs.List("/")
		require.NoError(t, err)
		require.Empty(t, names)
	}
}

func TestWideFilesAreAsDocumented(t *testing.T) {
	for format, want := range map[Format]string{
		{Wide: true}:             "TIERCOIX\x00\x00\x00\x01\x00\x00\x00\x10" + "\x00\x00\x00\x01\x00\x00\x00\x00" + "\x00\x00\x00\x02\x00\x00\x00\x07",
		{Wide: true, Time: true}: "TIERCTIX\x00\x00\x00\x01\x00\x00\x00\x10" + "\x00\x00\x00\x01\x00\x00\x00\x07" + "\x00\x00\x00\x02\x00\x00\x00\x00",
	} {
		pool := files.NewPool(crashfs.New(), 1)
		x := New(pool, "/7", 7, format)
		x.Add(Entry{1<<32 + 7, 2<<32 + 7})
		require.NoError(t, x.Sync())
		content, err := pool.ReadFile("/7"+format.Suffix(), 100)
		require.NoError(t, err)
		require.Equal(t, want, string(content))
	}
}

func FuzzFormats(f *testing.F) {
	for i, format := range Formats {
		f.Add(uint8(i), append(format.header(), make([]byte, 48)...))
	}
	f.Fuzz(func(t *testing.T, kind uint8, content []byte) {
		format, file := Formats[int(kind)%len(Formats)], bytes.NewReader(content)
		count, whole, err := format.Count(file, file.Size())
		if err != nil || count == 0 {
			return
		}
		entries := make([]Entry, count)
		require.NoError(t, format.Read(file, 1000, 0, entries))
		encoded, err := format.encode(entries, 1000)
		require.NoError(t, err)
		encoded = append(format.header(), encoded...)
		require.True(t, bytes.HasPrefix(content, encoded))
		require.Equal(t, whole, len(content) == len(encoded))
	})
}
