// Package tier gives a broker both tiers of a partition. It joins a
// [localog.Log] to a sidecar, which keeps the older segments in a bucket.
//
// The broker calls [Log.Lead] or [Log.Follow] whenever the partition's leader
// changes. A leader appends to the local log and moves its high watermark, and a
// follower passes what it fetches to [Log.Replicate]. Both serve consumers with
// [Log.Read] and [Log.OffsetForTimestamp]. In the background, a leader copies
// committed segments, and every replica applies [Retention].
//
// # Safety
//
// An offset and its leader epoch identify a record. The bucket may also hold
// records that a change of leader has lost, so a replica uses a remote segment
// only for offsets at which its own log has the same epoch. This relies on two
// rules of the broker's: an epoch has one leader, and a leader that has crashed
// or truncated its log goes on in a new epoch.
//
// # Crashes
//
// The package keeps no files. After a restart it finds what is left to do from
// the local log and the bucket, and resumes an interrupted copy.
//
// # Concurrency and ownership
//
// Every method is safe for concurrent use, but the broker must not append while
// [Log.Lead] or [Log.Follow] runs. Returned slices belong to the caller.
package tier
