package catalog

import (
	"testing"

	"github.com/stretchr/testify/assert"

	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestWhichOfSeveralCopiesIsRead(t *testing.T) {
	var (
		whole     = metadata.Segment{ExactRange: true}
		compacted = metadata.Segment{ExactRange: true, Compacted: true}
		endsEarly = metadata.Segment{ExactRange: true, EndsEarly: true}
		inexact   = metadata.Segment{Compacted: true}
	)
	type stored struct {
		metadata.Segment
		first, last int64
	}
	// The copies are in the order of their upload, and offset 5 is read.
	for name, c := range map[string]struct {
		copies []stored
		want   int
		last   int64
	}{
		"whole copies: the furthest":         {[]stored{{whole, 0, 19}, {whole, 5, 9}}, 0, 19},
		"compacted after whole":              {[]stored{{whole, 0, 19}, {compacted, 5, 9}}, 1, 9},
		"an older backup uploaded later":     {[]stored{{compacted, 0, 9}, {whole, 0, 9}}, 0, 9},
		"compacted twice":                    {[]stored{{compacted, 0, 9}, {compacted, 0, 9}}, 1, 9},
		"emptied after being compacted":      {[]stored{{compacted, 0, 9}, {endsEarly, 0, 9}}, 1, 9},
		"a file that was missing at first":   {[]stored{{endsEarly, 0, 9}, {whole, 5, 9}}, 1, 9},
		"a compacted copy begins further on": {[]stored{{whole, 0, 19}, {compacted, 8, 19}}, 0, 7},
		"an inexact copy yields":             {[]stored{{inexact, 0, 9}, {whole, 0, 9}}, 1, 9},
		"inexact copies: the first":          {[]stored{{inexact, 0, 9}, {inexact, 0, 9}}, 0, 9},
	} {
		for _, names := range []string{"ab", "ba"} {
			var all []metadata.Found
			var furthest metadata.Found
			for i, s := range c.copies {
				s.Metadata = &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: &pb.RemoteLogSegmentId{Id: names[i : i+1]}, EventTimestampMs: int64(i)}
				all = append(all, metadata.Found{Segment: s.Segment, FirstOffset: s.first, LastOffset: s.last})
				if s.first <= 5 && s.last > furthest.LastOffset {
					furthest = all[i]
				}
			}
			got := choose(all, 5, furthest)
			assert.Equal(t, []int64{int64(c.want), c.last}, []int64{got.Metadata.EventTimestampMs, got.LastOffset}, name)
		}
	}
}
