package config

import (
	"bytes"
	"fmt"
	"log/slog"
	"os"
	"path/filepath"
	"sync"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

type values = map[string]string

func openLive(t *testing.T, dir string, set ...string) *Live {
	t.Helper()
	live, err := OpenLive(load(t, append(set, "data.dir="+dir)...))
	require.NoError(t, err)
	return live
}

func alter(t *testing.T, live *Live, topic string, set values, del ...string) {
	t.Helper()
	_, err := live.Alter(topic, set, del, false)
	require.NoError(t, err)
}

func entry(t *testing.T, live *Live, topic, name string) Entry {
	for _, e := range live.Describe(topic) {
		if e.Name == name {
			return e
		}
	}
	t.Fatalf("%s is not described", name)
	return Entry{}
}

func TestAlteredSettingsLayerAndSurviveARestart(t *testing.T) {
	dir := filepath.Join(t.TempDir(), "new")
	live := openLive(t, dir, "log.segment.bytes=2GiB")
	var seen []int64
	live.OnChange(func() { seen = append(seen, live.Topic("a").SegmentBytes) })
	alter(t, live, "", values{"log.segment.bytes": "3GiB", "fetch.max.bytes": "1MiB"})
	alter(t, live, "a", values{"segment.bytes": "4GiB"})
	assert.Equal(t, []int64{3 << 30, 4 << 30}, seen)

	live = openLive(t, dir, "log.segment.bytes=2GiB")
	assert.EqualValues(t, 1<<20, live.Config().FetchMaxBytes)
	assert.EqualValues(t, 3<<30, live.Topic("b").SegmentBytes)
	assert.Equal(t, values{"segment.bytes": "4294967296"}, live.Overrides("a"))
	assert.Equal(t, []string{"a"}, live.AlteredTopics())
	assert.Equal(t, Entry{Name: "segment.bytes", Value: "4294967296", Source: SourceTopic, Kind: Number, Synonyms: []Synonym{
		{"segment.bytes", "4294967296", SourceTopic}, {"log.segment.bytes", "3221225472", SourceBroker},
		{"log.segment.bytes", "2147483648", SourceStatic}, {"log.segment.bytes", "1073741824", SourceDefault},
	}}, entry(t, live, "a", "segment.bytes"))
	assert.True(t, entry(t, live, "", "store.url").ReadOnly)

	alter(t, live, "a", nil, "segment.bytes", "retention.ms")
	alter(t, live, "", nil, "log.segment.bytes")
	live = openLive(t, dir, "log.segment.bytes=2GiB")
	assert.EqualValues(t, 2<<30, live.Topic("a").SegmentBytes)
	assert.Empty(t, live.AlteredTopics())
}

func TestARefusedAlterChangesNothing(t *testing.T) {
	dir := t.TempDir()
	live := openLive(t, dir)
	live.OnChange(func() { t.Error("a change was announced") })
	for _, c := range []struct {
		topic string
		set   values
		del   []string
		want  string
	}{
		{"a", values{"retention.ms": "5", "segment.bytes": "13"}, nil, `segment.bytes="13": want a size from 14`},
		{"a", values{"log.segment.bytes": "1GiB"}, nil, "did you mean segment.bytes?"},
		{"a", values{"fetch.max.bytes": "1GiB"}, nil, "not of a topic"},
		{"a", values{"retention.ms": "5", "local.retention.ms": "6"}, nil, "local.retention.ms=6 is more than retention.ms=5"},
		{"a", values{"retention.ms": "5"}, []string{"retention.ms"}, "both set and deleted"},
		{"a", nil, []string{"retension.ms"}, "did you mean retention.ms?"},
		{"../a", values{"retention.ms": "5"}, nil, "topic"},
		{"", values{"store.url": "s3://other"}, nil, "cannot change at run time"},
		{"", values{"log.roll.hours": "1"}, nil, "alter log.roll.ms"},
		{"", values{"segment.bytes": "1GiB"}, nil, "did you mean log.segment.bytes?"},
	} {
		_, err := live.Alter(c.topic, c.set, c.del, false)
		assert.ErrorIs(t, err, ErrInvalid)
		assert.ErrorContains(t, err, c.want)
	}
	warnings, err := live.Alter("a", values{"segment.bytes": "14"}, nil, true)
	require.NoError(t, err)
	assert.Len(t, warnings, 1)
	assert.NoFileExists(t, filepath.Join(dir, alteredFileName))

	require.NoError(t, os.Mkdir(filepath.Join(dir, alteredFileName), 0o700))
	_, err = live.Alter("a", values{"segment.bytes": "14"}, nil, false)
	assert.ErrorContains(t, err, "saving the settings")
	assert.NotErrorIs(t, err, ErrInvalid)
	assert.Equal(t, live.Config().TopicDefaults, live.Topic("a"))
}

func TestLocalRetentionNeverPassesTheTotal(t *testing.T) {
	dir := t.TempDir()
	assert.EqualValues(t, 1000, openLive(t, dir, "log.retention.ms=1000").Topic("a").LocalRetentionMs)

	live := openLive(t, dir, "log.local.retention.ms=500", "log.retention.bytes=9")
	assert.EqualValues(t, 9, live.Topic("a").LocalRetentionBytes)
	alter(t, live, "inherits", values{"retention.ms": "100"})
	assert.EqualValues(t, 100, live.Topic("inherits").LocalRetentionMs)
	_, err := live.Alter("", values{"log.retention.ms": "100"}, nil, false)
	assert.ErrorIs(t, err, ErrInvalid)

	alter(t, live, "own", values{"local.retention.ms": "900"})
	live = openLive(t, dir, "log.retention.ms=700")
	assert.EqualValues(t, 700, live.Topic("own").LocalRetentionMs)
	alter(t, live, "own", values{"segment.ms": "1"})
}

func TestAnUnreadableFileStopsStartUp(t *testing.T) {
	for content, want := range map[string]string{
		``:                             "unexpected end",
		`{"version":1,"topics":{"a":`:  "unexpected end",
		`{}`:                           "format version 0",
		`{"version":2,"topics":["a"]}`: "format version 2, and this release reads version 1",
		`{"version":1,"topics":{"a":{"retention.ms":"x"}}}`:  `topic a: retention.ms="x"`,
		`{"version":1,"topcis":{"a":{"retention.ms":"-1"}}}`: `topcis`,
	} {
		dir := t.TempDir()
		require.NoError(t, os.WriteFile(filepath.Join(dir, alteredFileName), []byte(content), 0o600))
		_, err := OpenLive(load(t, "data.dir="+dir))
		assert.ErrorContains(t, err, want)
		assert.ErrorContains(t, err, alteredFileName)
	}
}

func TestSensitiveValuesAreWithheld(t *testing.T) {
	live := openLive(t, t.TempDir(), "store.sse=sse-kms", "store.sse.kms.key.id=hunter2")
	var logged bytes.Buffer
	slog.New(slog.NewTextHandler(&logged, nil)).Info("settings", "", live)
	assert.Contains(t, logged.String(), " log.segment.bytes=1073741824 ")
	assert.NotContains(t, logged.String()+fmt.Sprint(live.Describe("")), "hunter2")
	assert.True(t, entry(t, live, "", "store.sse.kms.key.id").Sensitive)
	assert.Equal(t, "hunter2", live.Config().Store.KMSKeyID)
}

func TestConcurrentChangesAreAllKept(t *testing.T) {
	dir := t.TempDir()
	live := openLive(t, dir)
	var group sync.WaitGroup
	for i := range 8 {
		group.Go(func() {
			topic := fmt.Sprint("t", i)
			_, err := live.Alter(topic, values{"segment.ms": fmt.Sprint(i + 1)}, nil, false)
			assert.NoError(t, err)
			assert.EqualValues(t, i+1, live.Topic(topic).SegmentMs)
		})
	}
	group.Wait()
	assert.Len(t, openLive(t, dir).AlteredTopics(), 8)
	assert.Zero(t, testing.AllocsPerRun(10, func() { _, _ = live.Config(), live.Topic("t1") }))
}

func TestSourcesHaveTheNumbersOfTheAPI(t *testing.T) {
	assert.EqualValues(t, pb.ConfigSource_CONFIG_SOURCE_DYNAMIC_TOPIC_CONFIG, SourceTopic)
	assert.EqualValues(t, pb.ConfigSource_CONFIG_SOURCE_DYNAMIC_BROKER_CONFIG, SourceBroker)
	assert.EqualValues(t, pb.ConfigSource_CONFIG_SOURCE_STATIC_BROKER_CONFIG, SourceStatic)
	assert.EqualValues(t, pb.ConfigSource_CONFIG_SOURCE_DEFAULT_CONFIG, SourceDefault)
}
