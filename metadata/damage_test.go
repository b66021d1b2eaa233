package metadata

import (
	"bytes"
	"errors"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/require"
)

// A damaged key sends a search astray, to records whose own checksums are right.
func TestADamagedKeyHidesNoSegment(t *testing.T) {
	const count, stride = 60, 17
	p, path := newPartition("t", 0), filepath.Join(t.TempDir(), "metadata.db")
	s := openStore(t, Options{Path: path})
	var steps, segments []Segment
	for i := range int64(count) {
		in := segmentOf(p, 10*i, 10*i+9, map[int32]int64{0: 10 * i})
		steps, segments = append(steps, in(CopyStarted), in(CopyFinished)), append(segments, in(CopyFinished))
	}
	require.NoError(t, s.Put(steps...))
	require.NoError(t, s.Close())
	sound, err := os.ReadFile(path)
	require.NoError(t, err)

	queries := map[string]func(*Store) (int, error){
		"Find": func(s *Store) (n int, _ error) {
			for i := range int64(count) {
				if found, err := s.Find(p, 0, 10*i+5); err != nil || found.FirstOffset != 10*i {
					return n, err
				}
				n++
			}
			return n, nil
		},
		"Get": func(s *Store) (int, error) {
			for n, segment := range segments {
				if _, err := s.Get(segment.Metadata.RemoteLogSegmentId); err != nil {
					return n, err
				}
			}
			return count, nil
		},
		"Last": func(s *Store) (int, error) {
			found, err := s.Last(p, 0)
			return int(found.LastOffset+1) / 10, err
		},
		"List": func(s *Store) (int, error) {
			page, err := s.List(Query{Topic: p.Topic, TopicID: p.TopicID})
			return len(page.Segments), err
		},
		"States": func(s *Store) (int, error) {
			states, err := s.States("t/"+p.TopicID, "t/"+p.TopicID+"/\xff")
			return len(states), err
		},
		"Summary": func(s *Store) (int, error) {
			summary, err := s.Summary(p)
			if err != nil {
				return 0, err
			}
			return int(summary.Segments), nil
		},
	}
	var places []int // every key holds the topic id
	for at := range sound {
		if bytes.HasPrefix(sound[at:], []byte(p.TopicID)) {
			places = append(places, at)
		}
	}
	noticed := 0
	for i, at := range places {
		if i%stride != 0 && i < len(places)-3 {
			continue
		}
		for _, value := range []byte{0, 0xff} {
			for name, query := range queries {
				damaged := bytes.Clone(sound)
				damaged[at] = value
				path := filepath.Join(t.TempDir(), "metadata.db")
				require.NoError(t, os.WriteFile(path, damaged, 0o600))
				s := openStore(t, Options{Path: path})
				if n, err := query(s); errors.Is(err, ErrDamaged) {
					noticed++
				} else if err != nil || n != count {
					t.Errorf("%s with byte %d set to %#x: %d segments, %v", name, at, value, n, err)
				}
			}
		}
	}
	require.NotZero(t, noticed)
}
