// Package localog is a partition log on local disk, in Kafka's format, whose
// segments may grow to 1 TiB. While no segment passes [MaxKafkaSegmentBytes],
// Kafka can open the directory as it is; [Downgrade] splits the larger ones.
//
// [Open] opens one partition directory. [OpenManager] opens every partition
// under a set of log directories. To keep a log's older segments in a bucket,
// give it to [github.com/tiercel/tiercel/tier].
//
// # Crashes
//
// An append survives a power loss once it returns, unless it is buffered. A
// buffered append survives the death of the process, and a power loss after the
// next sync. What survives is always a prefix of the log, in whole batches. The
// effects of a roll, truncation, restart or release, and of AdvanceStartOffset,
// StartEpoch and RestoreEpochs, are durable when they return.
//
// Opening a log trims a torn tail and rebuilds missing or damaged indexes.
// Damage in data that was synced is a [CorruptError], and the log files stay as
// they are. A failed sync takes the log offline until it is opened again.
//
// # Concurrency
//
// Every method of [Log] and [Manager] is safe for concurrent use. Readers never
// block the writer, and concurrent synced appends share their syncs. Readers
// see an append only when it can no longer fail.
//
// # Ownership
//
// Appends neither change nor keep the bytes they are given. Returned slices
// belong to the caller. A [Range] must be closed.
package localog
