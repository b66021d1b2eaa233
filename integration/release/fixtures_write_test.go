package release_test

import (
	"bytes"
	"encoding/json"
	"fmt"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/protobuf/encoding/protojson"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

const (
	hostedTopic, brokerTopic = "hosted", "broker"
	segmentRecords           = 12
)

// fixtureWriter makes the sidecar under test write a fixture. It uses the default store, inside the data directory.
// Any other store would have a new URL in each copy of the fixture, and the sidecar would then rebuild metadata.db.
type fixtureWriter struct {
	fixture
	s    *sidecar
	next map[string]int64
}

func writeFixture(t *testing.T, to string) {
	w := &fixtureWriter{fixture: fixture{t: t, dir: t.TempDir()}, next: map[string]int64{}}
	keyring := w.path("test-only.keyring")
	run(t, w.dir, testenv.Binary(t), "keyring", "init", keyring)
	require.NoError(t, os.Mkdir(w.path("broker"), 0o750))
	// Nothing may depend on the day on which the fixture is opened.
	w.Settings = map[string]map[string]string{
		"":          {"fetch.max.bytes": "2000000", "log.local.retention.ms": "-1"},
		hostedTopic: {"segment.ms": "3153600000000", "segment.bytes": "17179869184", "index.interval.bytes": "1024"},
	}
	w.restart()
	for topic, set := range w.Settings {
		w.s.alter(topic, set)
	}
	w.host("deleted", 10)
	w.LogStart = w.next[hostedTopic]
	_, err := w.s.DeleteRecords(t.Context(), &pb.DeleteRecordsRequest{Topic: hostedTopic, BeforeOffset: w.LogStart})
	require.NoError(t, err)

	const zstd = "store.compression=zstd"
	encrypted := "store.encryption.keyring=" + keyring
	var last storedSegment
	for _, coding := range []struct {
		name string
		// A compressed segment gets values large enough for several chunks, since they take no space.
		valueBytes int
		settings   []string
	}{
		{"plain", 300, nil},
		{"compressed", 200_000, []string{zstd}},
		{"compressed and encrypted", 200_000, []string{zstd, encrypted}},
		{"encrypted", 300, []string{encrypted}},
	} {
		// The two encrypted codings get different keys.
		run(t, w.dir, testenv.Binary(t), "keyring", "rotate", keyring)
		w.restart(coding.settings...)
		last = w.host(coding.name, coding.valueBytes)
		w.Segments = append(w.Segments, last, w.handIn(coding.name, coding.valueBytes))
	}

	// The last tiered segment also stays on the disk, before the untiered records.
	untiered := w.records(hostedTopic, 300)
	w.s.append(hostedTopic, encode(untiered...))
	w.Untiered, w.LocalStart = spanOf(hostedTopic, untiered), last.Records.Start
	w.Settings[hostedTopic]["local.retention.bytes"] = fmt.Sprint(
		int(last.metadata(t).SegmentSizeInBytes) + len(encode(untiered...)),
	)
	w.s.alter(hostedTopic, w.Settings[hostedTopic])
	w.s.awaitLocalStart(hostedTopic, w.LocalStart)
	w.leaveWorkUnfinished()

	writeContents(t, w.dir, w.contents)
	require.NoError(t, os.RemoveAll(to))
	require.NoError(t, os.CopyFS(to, os.DirFS(w.dir)))
	// Git keeps no empty directory.
	run(t, to, "find", ".", "-type", "d", "-empty", "-delete")
}

func writeContents(t *testing.T, dir string, contents any) {
	text, err := json.MarshalIndent(contents, "", "  ")
	require.NoError(t, err)
	require.NoError(t, os.WriteFile(filepath.Join(dir, "contents.json"), append(text, '\n'), 0o600))
}

func (w *fixtureWriter) restart(settings ...string) {
	if w.s != nil {
		w.s.stop()
	}
	w.s = start(w.t, noStore, w.path("data"), append(settings, "segment.roots="+w.path("broker"))...)
}

// records returns the records of a topic's next segment.
func (w *fixtureWriter) records(topic string, valueBytes int) (records []batch.Record) {
	for range segmentRecords {
		offset := w.next[topic]
		w.next[topic]++
		records = append(records, batch.Record{
			Offset: offset, Timestamp: 1_700_000_000_000 + offset*1000, Key: fmt.Append(nil, topic, offset),
			Value:   bytes.Repeat(noise(int(offset), 10), valueBytes/10),
			Headers: []batch.RecordHeader{{Key: "number", Value: fmt.Append(nil, offset)}},
		})
	}
	return records
}

func (w *fixtureWriter) describe(
	coding string,
	m *pb.RemoteLogSegmentMetadata,
	log []byte,
	records []batch.Record,
) storedSegment {
	text, err := protojson.Marshal(m)
	require.NoError(w.t, err)
	return storedSegment{
		Coding:   coding,
		Metadata: text,
		Log:      digest(log),
		Records:  spanOf(m.RemoteLogSegmentId.Topic, records),
		Indexes:  map[string]string{},
	}
}

// host appends a segment to the hosted log, and waits until it is tiered.
func (w *fixtureWriter) host(coding string, valueBytes int) storedSegment {
	records := w.records(hostedTopic, valueBytes)
	w.s.append(hostedTopic, encode(records...))
	w.s.roll(hostedTopic)
	m := w.s.awaitSegment(hostedTopic, records[0].Offset)
	stem := w.path(fmt.Sprintf("data/logs/%s-0/%020d", hostedTopic, m.StartOffset))
	stored := w.describe(coding, m, readFile(w.t, stem+".log"), records)
	stored.Indexes = w.s.indexDigests(m.RemoteLogSegmentId)
	require.Equal(w.t, digest(readFile(w.t, stem+".index")), stored.Indexes["INDEX_TYPE_OFFSET"])
	require.Equal(w.t, digest(readFile(w.t, stem+".timeindex")), stored.Indexes["INDEX_TYPE_TIMESTAMP"])
	return stored
}

// handIn copies a broker's segment with an index of every type. The sidecar parses only the leader epochs, so the
// other indexes are random bytes.
func (w *fixtureWriter) handIn(coding string, valueBytes int) storedSegment {
	records := w.records(brokerTopic, valueBytes)
	log, base := encode(records...), records[0].Offset
	request, digests := brokerSegment(w.t, w.path("broker"), brokerTopic, base, log), map[string]string{}
	request.Metadata = &pb.RemoteLogSegmentMetadata{
		BrokerId:            7,
		CustomMetadata:      []byte(coding),
		SegmentLeaderEpochs: map[int32]int64{3: base},
	}
	for kind := pb.IndexType(1); pb.IndexType_name[int32(kind)] != ""; kind++ {
		data := noise(int(base)+int(kind), 96)
		if kind == pb.IndexType_INDEX_TYPE_LEADER_EPOCH {
			data = []byte("0\n1\n3 0\n")
		}
		request.Indexes = append(request.Indexes,
			&pb.SegmentIndex{Type: kind, Source: &pb.SegmentIndex_Data{Data: data}})
		digests[kind.String()] = digest(data)
	}
	m, err := w.s.copy(request)
	require.NoError(w.t, err)
	require.NoError(w.t, os.Remove(request.LogPath))
	stored := w.describe(coding, m, log, records)
	stored.Indexes = digests
	return stored
}

// leaveWorkUnfinished makes the store unusable, asks for a delete and a copy, and stops the sidecar.
func (w *fixtureWriter) leaveWorkUnfinished() {
	t, store, away := w.t, w.path("data/remote"), w.path("away")
	w.UnfinishedDelete = w.handIn("encrypted", 10)
	records := w.records(brokerTopic, 10)
	request := brokerSegment(t, w.path("broker"), brokerTopic, records[0].Offset, encode(records...))
	await(t, func(c *assert.CollectT) {
		listed, err := w.s.ListSegments(t.Context(), &pb.ListSegmentsRequest{})
		require.NoError(c, err)
		require.Len(c, listed.Segments, len(w.Segments)+1)
	})

	require.NoError(t, os.Rename(store, away))
	require.NoError(t, os.WriteFile(store, nil, 0o600))
	_, err := w.s.DeleteSegment(t.Context(),
		&pb.DeleteSegmentRequest{SegmentId: w.UnfinishedDelete.metadata(t).RemoteLogSegmentId})
	require.NoError(t, err)
	_, err = w.s.copy(request)
	require.Error(t, err)
	listed, err := w.s.ListSegments(t.Context(), &pb.ListSegmentsRequest{Topic: brokerTopic})
	require.NoError(t, err)
	w.UnfinishedCopy = listed.Segments[len(listed.Segments)-1].RemoteLogSegmentId.Id
	w.CopySource = brokerTopic + "-0/" + filepath.Base(request.LogPath)
	w.s.stop()
	require.NoError(t, os.Remove(store))
	require.NoError(t, os.Rename(away, store))
}
