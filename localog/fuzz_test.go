package localog

import (
	"bytes"
	"fmt"
	"hash/crc32"
	"slices"
	"testing"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/testenv/crashfs"
	"github.com/tiercel/tiercel/localog/batch"
)

// sampleLog returns a closed log of two wide segments and a narrow one, and the paths of its files.
func sampleLog(f *testing.F) (fs *crashfs.FS, opts Options, paths []string) {
	fs = crashfs.New()
	opts = inMemory(fs, configWith(func(c *Config) { c.SegmentBytes, c.IndexIntervalBytes = 2000, 300 }))
	opts.limits = smallLimits
	l, err := Create(memDir, Origin{TopicID: [16]byte{1}}, opts)
	require.NoError(f, err)
	fill(f, l, buffered, 26)
	require.NoError(f, l.Close())
	names, err := fs.List(memDir)
	require.NoError(f, err)
	for _, name := range names {
		paths = append(paths, memDir+"/"+name)
	}
	return fs, opts, paths
}

// FuzzOpen replaces one file of a log. Open must refuse, or serve only sound batches.
func FuzzOpen(f *testing.F) {
	sample, opts, paths := sampleLog(f)
	e, err := newEnv(opts)
	require.NoError(f, err)
	for i, path := range paths {
		content, err := e.pool.ReadFile(path, maxTextBytes)
		require.NoError(f, err)
		f.Add(uint8(i), content)
	}
	f.Fuzz(func(t *testing.T, file uint8, content []byte) {
		opts, path := opts, paths[int(file)%len(paths)]
		opts.fs = sample.Kill()
		e, err := newEnv(opts)
		require.NoError(t, err)
		require.NoError(t, e.pool.ReplaceFile(path, content))
		_, suffix, _ := kafkafile.ParseName(path[len(memDir)+1:])
		isIndex := suffix != "" && suffix != logSuffix

		l, err := Open(memDir, opts)
		if err != nil {
			require.ErrorIs(t, err, ErrCorrupt)
			require.False(t, isIndex, "an index can always be rebuilt")
			return
		}
		defer l.abandon()
		for offset := l.Offsets().LocalStart; offset < 26; offset++ {
			got, next, err := readOnce(l, offset, ReadOptions{MaxBytes: 700, AtLeastOne: true})
			if suffix != logSuffix {
				require.NoError(t, err)
				require.Greater(t, next, offset)
				require.Equal(t, filled(offset, next), got)
			} else if err == nil {
				var scanner batch.Scanner
				_, _ = scanner.Write(got)
				require.NoError(t, scanner.Close())
			}
			if found, _, err := l.OffsetForTimestamp(offset); suffix != logSuffix {
				require.NoError(t, err)
				require.Equal(t, offset, found)
			}
		}
	})
}

func FuzzAppend(f *testing.F) {
	for _, b := range kafkaBatches(f) {
		f.Add(b, true)
		f.Add(b, false)
	}
	f.Fuzz(func(t *testing.T, b []byte, leader bool) {
		if len(b) >= batch.HeaderSize && b[16] == 2 {
			b = resealed(b, func([]byte) {})
		}
		opts := inMemory(crashfs.New(), Config{})
		l := open(t, memDir, opts)
		add := l.AppendAsFollower
		if leader {
			add = l.Append
		}
		got, err := add(b, synced)
		require.NoError(t, l.Close())
		l = open(t, memDir, opts)
		if err != nil {
			require.Empty(t, readAll(t, l))
			return
		}
		require.Len(t, readAll(t, l), len(b))
		require.Equal(t, got.LastOffset+1, l.Offsets().End)
	})
}

func FuzzCheckpoint(f *testing.F) {
	seed := encodeBlock(restartPoint(3, Origin{FirstOffset: 9}))
	f.Add(seed[:len(seed)-4])
	f.Fuzz(func(t *testing.T, block []byte) {
		content := make([]byte, checkpointBytes)
		copy(content, block)
		sum := crc32.Checksum(content[:len(seed)-4], castagnoli)
		copy(content[len(seed)-4:], []byte{byte(sum >> 24), byte(sum >> 16), byte(sum >> 8), byte(sum)})
		if c, mark, err := parseCheckpoint(content); err == nil {
			require.True(t, c.plausible())
			require.GreaterOrEqual(t, mark.Offset, c.Tip.Next)
		}
	})
}

func FuzzTextFiles(f *testing.F) {
	f.Add([]byte("0\r\n2\r\n1 0\r\n4 17\r\n"))
	f.Add(formatTopicID([16]byte{1, 2, 3}))
	f.Add(kafkafile.FormatList([]string{cut{0, 5, 9, 2}.String()}))
	f.Add(kafkafile.FormatList([]string{`events-0 "/mnt/a b"`}))
	f.Fuzz(func(t *testing.T, text []byte) {
		if epochs, err := parseEpochs(text); err == nil {
			require.True(t, slices.IsSortedFunc(epochs, func(a, b EpochStart) int { return int(a.Epoch) - int(b.Epoch) }))
		}
		if id, err := parseTopicID(text); err == nil {
			again, err := parseTopicID(formatTopicID(id))
			require.NoError(t, err)
			require.Equal(t, id, again)
		}
		cuts, _ := parseJournal(text)
		for _, c := range cuts {
			require.True(t, bytes.Contains(text, []byte(c.String())))
		}
		places, _ := parseCatalog(text)
		for p := range places {
			require.NoError(t, p.validate())
		}
		if base, suffix, ok := kafkafile.ParseName(string(text)); ok {
			require.Equal(t, string(text), fmt.Sprintf("%020d%s", base, suffix))
		}
	})
}
