package catalog

import (
	"log/slog"
	"path/filepath"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/metadata"
)

func TestWhichOfSeveralCopiesIsRead(t *testing.T) {
	var (
		whole     = segment.Manifest{ExactRange: true}
		compacted = segment.Manifest{ExactRange: true, Compacted: true}
		endsEarly = segment.Manifest{ExactRange: true, EndsEarly: true}
		inexact   = segment.Manifest{Compacted: true}
	)
	type stored struct {
		kind        segment.Manifest
		first, last int64
	}
	// The copies are a, b, c and so on, in the order of their upload. want names the one read at each offset.
	for name, c := range map[string]struct {
		copies []stored
		want   string
	}{
		"whole copies: the furthest":           {[]stored{{whole, 0, 3}, {whole, 1, 2}}, "aaaa"},
		"the whole history is there":           {[]stored{{whole, 0, 1}, {whole, 2, 3}, {compacted, 0, 3}}, "aabb"},
		"a backup that was uploaded later":     {[]stored{{endsEarly, 0, 1}, {compacted, 2, 3}, {whole, 0, 3}}, "cccc"},
		"later offsets were only compacted":    {[]stored{{whole, 0, 1}, {endsEarly, 0, 1}, {compacted, 2, 3}}, "bbcc"},
		"whole again after the compacted part": {[]stored{{whole, 0, 0}, {whole, 2, 3}, {compacted, 0, 3}}, "ccbb"},
		"compacted twice":                      {[]stored{{compacted, 0, 3}, {compacted, 0, 3}}, "bbbb"},
		"emptied after being compacted":        {[]stored{{compacted, 0, 3}, {endsEarly, 0, 3}}, "bbbb"},
		"a directory that lacked a file":       {[]stored{{whole, 0, 1}, {whole, 2, 3}, {endsEarly, 0, 3}}, "aabb"},
		"an inexact copy yields":               {[]stored{{inexact, 0, 3}, {whole, 0, 3}}, "bbbb"},
		"inexact copies: the first":            {[]stored{{inexact, 0, 3}, {inexact, 0, 3}}, "aaaa"},
	} {
		for _, idStep := range []int{1, -1} {
			meta, err := metadata.Open(metadata.Options{Path: filepath.Join(t.TempDir(), "metadata.db")})
			require.NoError(t, err)
			known := New(Options{Metadata: meta, Log: slog.New(slog.DiscardHandler)})
			for i, s := range c.copies {
				m := s.kind
				m.Topic, m.TopicID, m.ID = "t", ids.ID{1}, ids.ID{byte(10 + idStep*i)}
				m.StartOffset, m.EndOffset, m.EventTimestampMs = s.first, s.last, int64(i)
				m.LeaderEpochs = ids.History{{Offset: s.first}}
				require.NoError(t, known.Move(RecordOf(&m)))
			}
			described, err := known.Recorded(ids.Partition{Topic: "t", TopicID: ids.ID{1}}, false)
			require.NoError(t, err)
			var got strings.Builder
			for offset := int64(0); offset < 4; {
				place, _, err := known.Seek(described.View, offset)
				require.NoError(t, err)
				got.WriteString(strings.Repeat(string(rune('a'+place.Metadata.EventTimestampMs)), int(place.Until-offset)))
				offset = place.Until
			}
			assert.Equal(t, c.want, got.String(), name)
			known.Close()
			require.NoError(t, meta.Close())
		}
	}
}
