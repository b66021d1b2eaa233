// Package config holds the one table of settings, from which parsing,
// validation, logging, DescribeConfigs and the reference page come.
//
// [Load] reads the settings given at start-up. [OpenLive] adds those altered at
// run time, which survive a crash once [Live.Alter] has returned. Every method
// may run concurrently. The slices inside a [Config] are shared and must not be
// changed; everything else that is returned belongs to the caller.
package config

import (
	"errors"
	"fmt"
	"log/slog"
	"time"
)

// ErrInvalid matches every error that is caused by a bad key or value.
var ErrInvalid = errors.New("invalid setting")

// Config is the sidecar's settings, which table.go describes. Paths are
// absolute, and an empty string means "off".
type Config struct {
	Listen             string
	ListenInsecure     bool
	MetricsListen      string
	PprofEnable        bool
	DataDir            string
	LogDirs            []string
	SegmentRoots       []string
	BrokerID           int32
	LoggingFormat      string
	LoggingLevel       slog.Level
	ShutdownTimeout    time.Duration
	MaxOpenFiles       int
	ClientStallTimeout time.Duration

	Store   Store
	TLS     TLS
	Auth    Auth
	Kafka   Kafka
	Cluster Cluster

	FetchMaxBytes       int64
	LivePriority        bool
	TaskInterval        time.Duration
	CopyBytesPerSecond  int64
	FetchBytesPerSecond int64
	CopyThreads         int
	RefreshPages        int

	MemoryBudgetBytes int64
	CacheMemoryBytes  int64
	CacheDiskBytes    int64
	CacheDir          string
	ReadAheadBytes    int64

	// TopicDefaults applies to a topic with no overrides.
	TopicDefaults Topic
}

// Store says where segments go, and in what form.
type Store struct {
	// URL is s3://bucket/prefix, or file:// and an absolute path. It is plain
	// text, with no percent-encoding.
	URL               string
	IsDefault         bool // store.url was not given
	Endpoint          string
	Region            string
	Driver            string
	ReadOnly          bool
	CheckRequired     bool
	Compression       string // "none" or "zstd"
	Keyring           string
	CAFile            string
	SSE               string // "", "sse-s3" or "sse-kms"
	KMSKeyID          string
	StorageClass      string
	StallTimeout      time.Duration
	PartBytes         int64
	UploadConcurrency int
	// AivenURL ends in Aiven's key.prefix, which need not end in a slash. Each of AivenKeys is id=path.
	AivenURL  string
	AivenKeys []string
}

// TLS names the server's PEM files.
type TLS struct {
	CertFile, KeyFile, ClientCAFile string
}

// Auth lists the client identities that hold each right.
type Auth struct {
	Read, Write, Admin []string
	// Each entry of these is identity=prefix.
	TopicPrefixes, GroupPrefixes []string
}

// Kafka is the settings of the Kafka listener.
type Kafka struct {
	Listen string
	// AdvertisedAddress is "" if clients are told the address that is listened on.
	AdvertisedAddress string
	OffsetsRetention  time.Duration
	NumPartitions     int32
	AutoCreateTopics  bool
}

// Cluster names the Kafka cluster that is recorded, if any.
type Cluster struct {
	BootstrapServers []string
	ClientConfig     string
	SnapshotInterval time.Duration
}

// MaxPartitions is the most partitions that a Kafka client can give a topic.
const MaxPartitions = 10_000

// Topic is the settings of one topic's hosted logs. A retention of -1 is
// unlimited. Local retention is never -2, and never above the total.
type Topic struct {
	SegmentBytes        int64
	SegmentMs           int64
	SegmentJitterMs     int64
	SegmentIndexBytes   int64
	IndexIntervalBytes  int64
	MaxMessageBytes     int64
	FlushMessages       int64
	FlushMs             int64
	RetentionBytes      int64
	RetentionMs         int64
	LocalRetentionBytes int64
	LocalRetentionMs    int64
	RemoteStorageEnable bool
	RemoteTailMs        int64 // -1 is off
	RemoteTailAck       bool
}

// invalidError matches ErrInvalid without repeating its text.
type invalidError struct{ error }

func (invalidError) Is(target error) bool { return target == ErrInvalid }

func invalidf(format string, args ...any) error {
	return invalidError{fmt.Errorf(format, args...)}
}
