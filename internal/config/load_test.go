package config

import (
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
)

func writeFile(t *testing.T, content string) string {
	path := filepath.Join(t.TempDir(), "tiercel.properties")
	require.NoError(t, os.WriteFile(path, []byte(content), 0o600))
	return path
}

func load(t *testing.T, set ...string) *Static {
	t.Helper()
	static, err := Load(Sources{Set: set})
	require.NoError(t, err)
	return static
}

func TestDefaults(t *testing.T) {
	dir := t.TempDir()
	t.Chdir(dir)
	static, data := load(t), filepath.Join(dir, "tiercel-data")
	assert.Empty(t, static.Warnings())
	assert.NoDirExists(t, data)
	assert.Equal(t, Config{
		Listen: "127.0.0.1:7405", DataDir: data, LogDirs: []string{data + "/logs"}, SegmentRoots: []string{},
		LoggingFormat: "text", LoggingLevel: slog.LevelInfo, ShutdownTimeout: 20 * time.Second, MaxOpenFiles: 512, ClientStallTimeout: 30 * time.Second,
		Store: Store{
			URL: "file://" + data + "/remote", IsDefault: true, Driver: "aws", CheckRequired: true, Compression: "none",
			StallTimeout: time.Minute, PartBytes: 16 << 20, UploadConcurrency: 4, AivenKeys: []string{},
		},
		Auth:          Auth{Read: []string{}, Write: []string{}, Admin: []string{}, TopicPrefixes: []string{}, GroupPrefixes: []string{}},
		Kafka:         Kafka{OffsetsRetention: 7 * 24 * time.Hour, NumPartitions: 1, AutoCreateTopics: true},
		Cluster:       Cluster{BootstrapServers: []string{}, SnapshotInterval: time.Minute},
		FetchMaxBytes: 57671680, LivePriority: true,
		TaskInterval: 30 * time.Second, CopyBytesPerSecond: math.MaxInt64, FetchBytesPerSecond: math.MaxInt64,
		CopyThreads: 10, RefreshPages: 2, MemoryBudgetBytes: 128 << 20, CacheMemoryBytes: 128 << 20, CacheDir: data + "/cache", ReadAheadBytes: 32 << 20,
		TopicDefaults: Topic{
			SegmentBytes: 1 << 30, SegmentMs: 7 * 24 * hourMs, SegmentIndexBytes: 10 << 20, IndexIntervalBytes: 4096, MaxMessageBytes: 1048588,
			FlushMessages: math.MaxInt64, FlushMs: math.MaxInt64, RetentionBytes: -1, RetentionMs: -1,
			LocalRetentionBytes: -1, LocalRetentionMs: 7 * 24 * hourMs, RemoteStorageEnable: true, RemoteTailMs: -1,
		},
	}, static.Config())
}

func TestEveryRowIsSound(t *testing.T) {
	static := load(t)
	for _, s := range settings {
		canonical, err := s.field.check(s.key, static.defaults[s], false)
		assert.NoError(t, err)
		assert.Equal(t, static.defaults[s], canonical, "the default of %s", s.key)
		assert.Equal(t, s.key, dotted(envName(s.key)))
	}
}

func TestNoTwoRowsShareAField(t *testing.T) {
	var seen []Config
	for _, s := range settings {
		var c Config
		for _, value := range []string{"7", "true", "warn"} {
			if assert.ObjectsAreEqual(Config{}, c) {
				s.field.assign(&c, value)
			}
		}
		assert.NotZero(t, c, s.key)
		assert.NotContains(t, seen, c, s.key)
		seen = append(seen, c)
	}
}

func TestSetBeatsEnvironmentBeatsFile(t *testing.T) {
	static, err := Load(Sources{
		File:    writeFile(t, "log.segment.bytes=1GiB\nfetch.max.bytes=1MiB\nbroker.id=1\nbroker.id=2\nlog.retention.ms=5\nlog.roll.hours=1\nlog.roll.ms=9"),
		Environ: []string{"TIERCEL_LOG_SEGMENT_BYTES=2GiB", "TIERCEL_FETCH_MAX_BYTES=2MiB", "TIERCEL_LOG_RETENTION_HOURS=2", "TIERCEL_SERVER=x", "TIERCEL_CLI_TLS_CA=x", "HOME=/"},
		Set:     []string{"log.segment.bytes=3GiB", " log.segment.bytes = 4GiB"},
	})
	require.NoError(t, err)
	c := static.Config()
	assert.EqualValues(t, 4<<30, c.TopicDefaults.SegmentBytes)
	assert.EqualValues(t, 2<<20, c.FetchMaxBytes)
	assert.EqualValues(t, 2, c.BrokerID)
	assert.EqualValues(t, 2*hourMs, c.TopicDefaults.RetentionMs)
	assert.EqualValues(t, 9, c.TopicDefaults.SegmentMs)
	require.Len(t, static.Warnings(), 2)
	assert.Contains(t, static.Warnings()[0], "line 6: log.roll.hours is ignored, since log.roll.ms is set")
	assert.Contains(t, static.Warnings()[1], "line 5: log.retention.ms is ignored, since log.retention.hours is set")
}

func TestValues(t *testing.T) {
	c := load(t, "log.retention.hours=-1", "log.retention.bytes=-5", "log.roll.hours=2147483647", "store.sse=SSE-KMS", "store.read.only=TRUE",
		"remote.log.manager.task.interval.ms=9223372036854775807", "metrics.listen=off", "log.dirs= /a/ , /b,,/a", "store.url=S3://bucket/a%20b/",
		"logging.level=DEBUG", "log.segment.bytes=1TiB").Config()
	assert.EqualValues(t, -1, c.TopicDefaults.RetentionMs)
	assert.EqualValues(t, -1, c.TopicDefaults.RetentionBytes)
	assert.EqualValues(t, math.MaxInt32*hourMs, c.TopicDefaults.SegmentMs)
	assert.EqualValues(t, 1<<40, c.TopicDefaults.SegmentBytes)
	assert.Greater(t, c.TaskInterval, 290*365*24*time.Hour)
	assert.Equal(t, []string{"/a", "/b"}, c.LogDirs)
	assert.Equal(t, []any{"s3://bucket/a%20b", "sse-kms", true, false, "", slog.LevelDebug},
		[]any{c.Store.URL, c.Store.SSE, c.Store.ReadOnly, c.Store.IsDefault, c.MetricsListen, c.LoggingLevel})
}

func TestRefusalsNameTheKeyValueAndRange(t *testing.T) {
	for _, bad := range []string{"-1", "13", "1099511627777", "9223372036854775808", "many", "", "1GiB # big", `"1GiB"`} {
		_, err := Load(Sources{Set: []string{"log.segment.bytes=" + bad}})
		assert.ErrorIs(t, err, ErrInvalid)
		assert.ErrorContains(t, err, `log.segment.bytes="`+strings.ReplaceAll(bad, `"`, `\"`)+`": want a size from 14 to 1099511627776`)
	}
	for set, want := range map[string]string{
		"fetch.max.bytes=1023":                               "from 1024",
		"log.retention.ms=7d":                                "want milliseconds from -1",
		"log.roll.hours=2147483648":                          "from 1 to 2147483647",
		"store.read.only=yes":                                "want true or false",
		"store.url=":                                         "want s3://bucket/prefix or file:///path",
		"store.url=s3:///prefix":                             "want s3://bucket/prefix",
		"store.url=https://host/bucket":                      "goes in store.endpoint",
		"store.url=s3://bucket/p # live":                     "a comment needs a line of its own",
		"store.endpoint=localhost:9000":                      "want https://host",
		"listen=7405":                                        "want host:port",
		"listen=:99999":                                      "0 to 65535",
		"data.dir=~/data":                                    "~ is not expanded",
		"data.dir=/a,/b":                                     "want one path",
		"data.dir=/a\x1b[2J":                                 `"/a\x1b[2J": want a path; it holds a control`,
		"log.dirs=,":                                         "the list is empty",
		"log.dirs=/a|cache.dir=/a/b":                         "overlap",
		"data.dir=/a|store.url=file:///a":                    "overlap",
		"tls.cert.file=/c":                                   "need each other",
		"tls.client.ca.file=/c":                              "needs tls.cert.file",
		"auth.read.identities=me":                            "need tls.client.ca.file",
		"store.sse.kms.key.id=k":                             "needs store.sse=sse-kms",
		"listen":                                             "want key=value",
		"log.retention.ms=5|log.local.retention.ms=6":        "log.local.retention.ms=6 is more than log.retention.ms=5",
		"log.retention.bytes=5|log.local.retention.bytes=-1": "log.local.retention.bytes=-1 is more than",
	} {
		_, err := Load(Sources{Set: strings.Split(set, "|")})
		assert.ErrorIs(t, err, ErrInvalid, set)
		assert.ErrorContains(t, err, want, set)
	}
}

func TestEveryBadValueIsReportedWithItsOrigin(t *testing.T) {
	file := writeFile(t, "\nbroker.id=x")
	_, err := Load(Sources{File: file, Environ: []string{"TIERCEL_FETCH_MAX_BYTES=1"}})
	assert.ErrorContains(t, err, file+" line 2: broker.id")
	assert.ErrorContains(t, err, "TIERCEL_FETCH_MAX_BYTES: fetch.max.bytes")
}

func TestUnknownKeys(t *testing.T) {
	assert.Equal(t, []string{
		`--set: unknown setting "log.segmnet.bytes" (did you mean log.segment.bytes?)`,
		`--set: unknown setting "retention.ms" (did you mean log.retention.ms?)`,
	}, load(t, "log.segmnet.bytes=1", "retention.ms=1").Warnings())
	for want, sources := range map[string]Sources{
		`"store.ulr" (did you mean store.url?)`:                          {Set: []string{"store.ulr=s3://b"}},
		`"STORE_URL" (did you mean store.url?)`:                          {File: writeFile(t, "STORE_URL=s3://b")},
		`"TIERCEL_STORE_ENDPONT" (did you mean TIERCEL_STORE_ENDPOINT?)`: {Environ: []string{"TIERCEL_STORE_ENDPONT=x"}},
	} {
		_, err := Load(sources)
		assert.ErrorContains(t, err, want)
	}
}

func TestSmallSegmentsDrawAWarning(t *testing.T) {
	assert.Empty(t, load(t, "log.segment.bytes=1MiB").Warnings())
	assert.Len(t, load(t, "log.segment.bytes=1048575").Warnings(), 1)
}

func TestErrorsHoldNoSecrets(t *testing.T) {
	for _, set := range []string{"store.secret.key=hunter2", "store.url=s3://me:hunter2@bucket/p", "store.url=s3://me:a/hunter2@bucket", "store.endpoint=https://me:hunter2@host", "store.endpoint=https://host?token=hunter2", "store.sse.kms.key.id=a hunter2"} {
		_, err := Load(Sources{Set: []string{set}})
		require.Error(t, err, set)
		assert.NotContains(t, err.Error(), "hunter2")
	}
	assert.NotContains(t, load(t, "ssl.key.password=hunter2").Warnings()[0], "hunter2")
}
