package config

import (
	"log/slog"
	"math"
	"time"
)

const (
	unlimited = -1
	inherit   = -2

	kib = 1 << 10
	mib = 1 << 20
	gib = 1 << 30
	tib = 1 << 40

	noMax    = math.MaxInt64
	never    = "9223372036854775807"
	oneWeek  = "604800000"
	inData   = "<data.dir>"
	hidden   = "[hidden]"
	minuteMs = 60_000
	hourMs   = 3_600_000
)

// setting describes one key: its default, its type and its entry in the reference page.
type setting struct {
	key       string
	topicKey  string        // the key by which a topic overrides it, if any; such a setting is also dynamic
	also      []alternative // Kafka's other keys for it, strongest first
	def       string        // the default in canonical form, in which inData stands for data.dir
	dynamic   bool
	sensitive bool
	field     field
	doc       string
}

// alternative is another key for a setting in milliseconds. Its unit is that many milliseconds.
type alternative struct {
	key  string
	unit int64
}

func (s *setting) alterable() bool { return s.dynamic || s.topicKey != "" }

type section struct {
	title    string
	settings []*setting
}

var table = []section{
	{"Sidecar", []*setting{
		{key: "listen", def: "127.0.0.1:7405", field: required(listenSyntax, func(c *Config) *string { return &c.Listen }),
			doc: "The address on which the sidecar serves gRPC. An address that other machines can reach needs " +
				"`tls.client.ca.file` or `listen.insecure`."},
		{key: "data.dir", def: "tiercel-data", field: required(pathSyntax, func(c *Config) *string { return &c.DataDir }),
			doc: "The directory that holds `metadata.db`, the settings altered at run time, and the directories " +
				"that are left at their defaults."},
		{key: "log.dirs", def: inData + "/logs", field: list(pathSyntax, 1, func(c *Config) *[]string { return &c.LogDirs }),
			doc: "The directories that hold hosted logs. Give one for each drive."},
		{key: "segment.roots", field: list(pathSyntax, 0, func(c *Config) *[]string { return &c.SegmentRoots }),
			doc: "The directories that `CopySegment` may read from, usually the broker's `log.dirs`."},
		{key: "broker.id", def: "0", field: count(0, math.MaxInt32, func(c *Config) *int32 { return &c.BrokerID }),
			doc: "The id that is recorded in the metadata of hosted logs' segments, and shown by `tiercel log-dirs`."},
		{key: "log.max.open.files", def: "512", field: count(1, 1<<20, func(c *Config) *int { return &c.MaxOpenFiles }),
			doc: "The most files that hosted logs keep open, however many segments and partitions there are."},
		{key: "client.stall.timeout.ms", def: "30000", field: duration(1, func(c *Config) *time.Duration { return &c.ClientStallTimeout }),
			doc: "A call fails once its client has read or sent nothing for this long."},
		{key: "shutdown.timeout.ms", def: "20000", field: duration(0, func(c *Config) *time.Duration { return &c.ShutdownTimeout }),
			doc: "How long running calls get to finish after SIGTERM."},
	}},
	{"Store", []*setting{
		{key: "store.url", def: "file://" + inData + "/remote", field: required(storeURLSyntax, func(c *Config) *string { return &c.Store.URL }),
			doc: "Where remote segments are stored. The default is on the local disk, so it does not protect " +
				"against losing that disk."},
		{key: "store.endpoint", field: optional(endpointSyntax, func(c *Config) *string { return &c.Store.Endpoint }),
			doc: "The S3 server, if it is not AWS. A different host or port counts as [another " +
				"store](stores.md#changing-the-store). Credentials come from the standard AWS chain, and are " +
				"refreshed."},
		{key: "store.region", field: optional(nameSyntax, func(c *Config) *string { return &c.Store.Region }),
			doc: "The bucket's region. If it is not set, it comes from the AWS environment."},
		{key: "store.driver", def: "aws", field: oneOf(func(c *Config) *string { return &c.Store.Driver }, "aws", "minio"),
			doc: "The client library for an `s3://` store."},
		{key: "store.read.only", def: "false", field: boolean(func(c *Config) *bool { return &c.Store.ReadOnly }),
			doc: "With `true`, the sidecar only lists and reads the store, and never writes or deletes there."},
		{key: "store.check.required", def: "true",
			field: boolean(func(c *Config) *bool { return &c.Store.CheckRequired }),
			doc: "With `true`, the sidecar exits if the start-up check finds the store set up wrongly. With " +
				"`false`, it stays up and ready, reports the failure, and repeats the check until it passes."},
		{key: "store.compression", def: "none", field: oneOf(func(c *Config) *string { return &c.Store.Compression }, "none", "zstd"),
			doc: "How new segments are compressed. Each chunk of 1 MiB is compressed by itself."},
		{key: "store.encryption.keyring", field: optional(pathSyntax, func(c *Config) *string { return &c.Store.Keyring }),
			doc: "A file of keys with which new segments are encrypted. `tiercel keyring init` writes one."},
		{key: "store.ca.file", field: optional(pathSyntax, func(c *Config) *string { return &c.Store.CAFile }),
			doc: "A PEM file of certificate authorities to trust for the endpoint, as well as the system's."},
		{key: "store.sse", def: "none", field: oneOf(func(c *Config) *string { return &c.Store.SSE }, "none", "sse-s3", "sse-kms"),
			doc: "The server-side encryption that is requested for new objects."},
		{key: "store.sse.kms.key.id", sensitive: true, field: optional(nameSyntax, func(c *Config) *string { return &c.Store.KMSKeyID }),
			doc: "The key for `sse-kms`. If it is not set, the store uses its default key."},
		{key: "store.storage.class", field: optional(nameSyntax, func(c *Config) *string { return &c.Store.StorageClass }),
			doc: "The storage class of segments' data and indexes, such as `STANDARD_IA`. Its objects must be " +
				"readable without a restore. Other objects keep the store's default class."},
		{key: "store.stall.timeout.ms", def: "60000", field: duration(1, func(c *Config) *time.Duration { return &c.Store.StallTimeout }),
			doc: "A request to the store is cancelled once it has made no progress for this long."},
		{key: "store.upload.part.bytes", def: "16777216", field: size(5*mib, 5*gib, func(c *Config) *int64 { return &c.Store.PartBytes }),
			doc: "The size of each part of a multipart upload, rounded up to whole MiB. It is raised for a segment " +
				"that would need more than 10,000 parts."},
		{key: "store.upload.concurrency", def: "4", field: count(1, 256, func(c *Config) *int { return &c.Store.UploadConcurrency }),
			doc: "How many parts of one segment are sent at once."},
		{key: "store.aiven.url", field: optional(aivenURLSyntax, func(c *Config) *string { return &c.Store.AivenURL }),
			doc: "Where [Aiven's plugin](aiven.md) stored its segments, which are then read in place. An `s3://` " +
				"location uses the same endpoint and credentials as `store.url`."},
		{key: "store.aiven.keys", field: list(aivenKeySyntax, 0, func(c *Config) *[]string { return &c.Store.AivenKeys }),
			doc: "The RSA private keys of Aiven's plugin, in PEM files, under the ids that the plugin had for them."},
	}},
	{"Tiering", []*setting{
		{key: "remote.log.manager.task.interval.ms", def: "30000", dynamic: true, field: duration(1, func(c *Config) *time.Duration { return &c.TaskInterval }),
			doc: "The time between background passes, which copy hosted logs' segments, apply retention and retry " +
				"deletes. Rolling a segment also starts a pass at once."},
		{key: "remote.log.manager.copier.thread.pool.size", def: "10", field: count(1, 1024, func(c *Config) *int { return &c.CopyThreads }),
			doc: "The most segments that are copied at once. A small `memory.budget.bytes` lowers it."},
		{key: "remote.log.manager.copy.max.bytes.per.second", def: never, dynamic: true, field: size(1, noMax, func(c *Config) *int64 { return &c.CopyBytesPerSecond }),
			doc: "The highest rate of all copies to the store together."},
		{key: "remote.log.manager.fetch.max.bytes.per.second", def: never, dynamic: true, field: size(1, noMax, func(c *Config) *int64 { return &c.FetchBytesPerSecond }),
			doc: "The highest rate of all reads of remote data together."},
		{key: "remote.refresh.pages.per.pass", def: "2", field: count(0, 1<<20, func(c *Config) *int { return &c.RefreshPages }),
			doc: "How many pages of the store's listing each background pass reads, to learn what other sidecars " +
				"have copied or deleted. 0 turns this off."},
	}},
	{"Reading and memory", []*setting{
		{key: "fetch.max.bytes", def: "57671680", dynamic: true, field: size(kib, noMax, func(c *Config) *int64 { return &c.FetchMaxBytes }),
			doc: "The most bytes that one `Fetch` or `ReadSegment` returns. A fetch's first batch is returned even " +
				"if it is larger."},
		{key: "fetch.live.priority.enable", def: "true", dynamic: true, field: boolean(func(c *Config) *bool { return &c.LivePriority }),
			doc: "Whether [replays give way](operations.md#live-readers-and-replays) to readers at the end of a hosted log."},
		{key: "memory.budget.bytes", def: "134217728", field: size(16*mib, noMax, func(c *Config) *int64 { return &c.MemoryBudgetBytes }),
			doc: "The memory that requests, replies, copies and read-ahead share. Work that does not fit waits until memory " +
				"is free."},
		{key: "cache.memory.bytes", def: "134217728", field: size(4<<20, noMax, func(c *Config) *int64 { return &c.CacheMemoryBytes }),
			doc: "The size of the cache of remote data in memory."},
		{key: "cache.disk.bytes", def: "0", field: size(0, noMax, func(c *Config) *int64 { return &c.CacheDiskBytes }),
			doc: "The size of the cache of remote data on disk. 0 turns it off."},
		{key: "cache.dir", def: inData + "/cache", field: required(pathSyntax, func(c *Config) *string { return &c.CacheDir }),
			doc: "The directory that holds the disk cache."},
		{key: "cache.read.ahead.bytes", def: "33554432", field: size(0, noMax, func(c *Config) *int64 { return &c.ReadAheadBytes }),
			doc: "How far ahead of a sequential reader the sidecar downloads. 0 turns read-ahead off."},
	}},
	{"Hosted logs", []*setting{
		{key: "log.segment.bytes", topicKey: "segment.bytes", def: "1073741824", field: size(14, tib, func(c *Config) *int64 { return &c.TopicDefaults.SegmentBytes }),
			doc: "The size at which a segment rolls, which means that it is closed and a new one begins. A size " +
				"below 1 MiB causes a warning. Kafka cannot open a segment larger than 2147483647 bytes."},
		{key: "log.roll.ms", topicKey: "segment.ms", also: []alternative{{"log.roll.hours", hourMs}}, def: oneWeek, field: millis(1, func(c *Config) *int64 { return &c.TopicDefaults.SegmentMs }),
			doc: "The age at which a segment rolls, even if the log is idle."},
		{key: "log.roll.jitter.ms", topicKey: "segment.jitter.ms", also: []alternative{{"log.roll.jitter.hours", hourMs}}, def: "0", field: millis(0, func(c *Config) *int64 { return &c.TopicDefaults.SegmentJitterMs }),
			doc: "A segment rolls early by a random time of up to this much."},
		{key: "log.index.size.max.bytes", topicKey: "segment.index.bytes", def: "10485760", field: size(4, math.MaxInt32, func(c *Config) *int64 { return &c.TopicDefaults.SegmentIndexBytes }),
			doc: "A segment rolls when one of its indexes reaches this size. If `segment.bytes` is above 2 GiB, " +
				"the limit grows in proportion."},
		{key: "log.index.interval.bytes", topicKey: "index.interval.bytes", def: "4096", field: size(0, math.MaxInt32, func(c *Config) *int64 { return &c.TopicDefaults.IndexIntervalBytes }),
			doc: "How many bytes of the log lie between two index entries."},
		{key: "message.max.bytes", topicKey: "max.message.bytes", def: "1048588", field: size(0, math.MaxInt32, func(c *Config) *int64 { return &c.TopicDefaults.MaxMessageBytes }),
			doc: "The largest batch that can be appended."},
		{key: "log.flush.interval.messages", topicKey: "flush.messages", def: never, field: count(1, noMax, func(c *Config) *int64 { return &c.TopicDefaults.FlushMessages }),
			doc: "Buffered appends are synced to disk after this many records."},
		{key: "log.flush.interval.ms", topicKey: "flush.ms", also: []alternative{{"log.flush.scheduler.interval.ms", 1}}, def: never, field: millis(0, func(c *Config) *int64 { return &c.TopicDefaults.FlushMs }),
			doc: "Buffered appends are synced to disk after this time."},
		{key: "log.retention.bytes", topicKey: "retention.bytes", def: "-1", field: sizeLimit(func(c *Config) *int64 { return &c.TopicDefaults.RetentionBytes }),
			doc: "Once a partition is larger than this, counting local and remote segments, its oldest segments " +
				"are deleted. -1 means no limit."},
		{key: "log.retention.ms", topicKey: "retention.ms", also: []alternative{{"log.retention.minutes", minuteMs}, {"log.retention.hours", hourMs}}, def: "-1", field: millis(unlimited, func(c *Config) *int64 { return &c.TopicDefaults.RetentionMs }),
			doc: "The age at which a segment is deleted from both the disk and the store. -1 means never. Kafka's " +
				"default is 7 days."},
		{key: "log.local.retention.bytes", topicKey: "local.retention.bytes", def: "-2", field: size(inherit, noMax, func(c *Config) *int64 { return &c.TopicDefaults.LocalRetentionBytes }),
			doc: "Once a partition takes more than this on the disk, segments that have been copied to the store " +
				"are deleted from the disk. -1 means no limit, and -2 means the same as `retention.bytes`."},
		{key: "log.local.retention.ms", topicKey: "local.retention.ms", def: oneWeek, field: millis(inherit, func(c *Config) *int64 { return &c.TopicDefaults.LocalRetentionMs }),
			doc: "The age at which a segment that has been copied to the store is deleted from the disk. -1 means " +
				"never, and -2 means the same as `retention.ms`."},
		{key: "remote.storage.enable", topicKey: "remote.storage.enable", def: "true", field: boolean(func(c *Config) *bool { return &c.TopicDefaults.RemoteStorageEnable }),
			doc: "Whether rolled segments are copied to the store."},
		{key: "log.remote.tail.ms", topicKey: "remote.tail.ms", def: "60000", field: millis(unlimited, func(c *Config) *int64 { return &c.TopicDefaults.RemoteTailMs }),
			doc: "The longest that a record stays on one disk only, while the store works. -1 turns this off, which " +
				"is the default if `store.url` is not set."},
		{key: "log.remote.tail.ack", topicKey: "remote.tail.ack", def: "false", field: boolean(func(c *Config) *bool { return &c.TopicDefaults.RemoteTailAck }),
			doc: "With `true`, a synced append, or one with `acks=all`, is answered only once the store has it, and " +
				"readers do not see it earlier."},
	}},
	{"Kafka listener", []*setting{
		{key: "kafka.listen", field: optional(hostPortSyntax, func(c *Config) *string { return &c.Kafka.Listen }),
			doc: "The address on which the sidecar serves Kafka clients. It shares the security settings of `listen`."},
		{key: "kafka.advertised.address", field: optional(hostPortSyntax, func(c *Config) *string { return &c.Kafka.AdvertisedAddress }),
			doc: "The address that Kafka clients are told to connect to, if it is not `kafka.listen`. It is needed when " +
				"listening on all interfaces."},
		{key: "num.partitions", def: "1", field: count(1, MaxPartitions, func(c *Config) *int32 { return &c.Kafka.NumPartitions }),
			doc: "The partition count of a topic that a Kafka client creates without giving one."},
		{key: "auto.create.topics.enable", def: "true", field: boolean(func(c *Config) *bool { return &c.Kafka.AutoCreateTopics }),
			doc: "Whether a Kafka client that asks about an unknown topic creates it, as a hosted topic. The default " +
				"is `false` if `cluster.bootstrap.servers` or `store.aiven.url` is set."},
		{key: "offsets.retention.minutes", def: "10080",
			field: number("a whole number", 1, math.MaxInt32, parseInteger, func(c *Config, minutes int64) {
				c.Kafka.OffsetsRetention = time.Duration(min(minutes, int64(math.MaxInt64/time.Minute))) * time.Minute
			}),
			doc: "How long a consumer group's offsets are kept once it has no members."},
	}},
	{"The cluster's snapshot", []*setting{
		{key: "cluster.bootstrap.servers", field: list(hostPortSyntax, 0, func(c *Config) *[]string { return &c.Cluster.BootstrapServers }),
			doc: "The Kafka cluster whose topics and groups are [recorded in the store](cluster.md)."},
		{key: "cluster.client.config", field: optional(pathSyntax, func(c *Config) *string { return &c.Cluster.ClientConfig }),
			doc: "A Kafka client's properties file, with `security.protocol` and its settings for SASL and TLS."},
		{key: "cluster.snapshot.interval.ms", def: "60000", field: duration(100, func(c *Config) *time.Duration { return &c.Cluster.SnapshotInterval }),
			doc: "The time between two looks at the cluster."},
	}},
	{"Security", []*setting{
		{key: "tls.cert.file", field: optional(pathSyntax, func(c *Config) *string { return &c.TLS.CertFile }),
			doc: "The sidecar's certificate chain, in PEM. Setting it turns TLS on."},
		{key: "tls.key.file", field: optional(pathSyntax, func(c *Config) *string { return &c.TLS.KeyFile }),
			doc: "The private key of that certificate, in PEM, with no passphrase."},
		{key: "tls.client.ca.file", field: optional(pathSyntax, func(c *Config) *string { return &c.TLS.ClientCAFile }),
			doc: "The authorities that sign client certificates, in PEM. Setting it turns client authentication on."},
		{key: "auth.read.identities", field: list(identitySyntax, 0, func(c *Config) *[]string { return &c.Auth.Read }),
			doc: "The clients that may read data and state."},
		{key: "auth.write.identities", field: list(identitySyntax, 0, func(c *Config) *[]string { return &c.Auth.Write }),
			doc: "The clients that may also append, and copy and delete segments. A broker needs this right."},
		{key: "auth.admin.identities", field: list(identitySyntax, 0, func(c *Config) *[]string { return &c.Auth.Admin }),
			doc: "The clients that may do everything."},
		{key: "auth.topic.prefixes", field: list(prefixSyntax, 0, func(c *Config) *[]string { return &c.Auth.TopicPrefixes }),
			doc: "Limits clients to the topics whose names start with a prefix. An identity may have several entries. " +
				"One with none has those of `*`, or else no limit."},
		{key: "auth.group.prefixes", field: list(prefixSyntax, 0, func(c *Config) *[]string { return &c.Auth.GroupPrefixes }),
			doc: "The same for consumer groups."},
		{key: "listen.insecure", def: "false", field: boolean(func(c *Config) *bool { return &c.ListenInsecure }),
			doc: "With `true`, `listen` and `kafka.listen` may be addresses beyond loopback without client authentication. Whoever " +
				"can reach them can then delete every record."},
	}},
	{"Metrics and logging", []*setting{
		{key: "metrics.listen", field: optional(hostPortSyntax, func(c *Config) *string { return &c.MetricsListen }),
			doc: "The HTTP address for `/metrics`, `/healthz` and `/readyz`."},
		{key: "metrics.pprof.enable", def: "false", field: boolean(func(c *Config) *bool { return &c.PprofEnable }),
			doc: "With `true`, `metrics.listen` also serves Go's profiles at `/debug/pprof/`."},
		{key: "logging.format", def: "text", field: oneOf(func(c *Config) *string { return &c.LoggingFormat }, "text", "json"),
			doc: "The format of the sidecar's own log."},
		{key: "logging.level", def: "info", field: level(func(c *Config) *slog.Level { return &c.LoggingLevel }),
			doc: "The least severe messages that are logged."},
	}},
}
