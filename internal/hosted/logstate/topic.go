package logstate

import "github.com/tiercel/tiercel/internal/ids"

// Topic is what the hosted logs of one topic have in common, whichever sidecars
// own them. Like states, its records form a numbered series in the bucket.
type Topic struct {
	Number int64 `json:"number"`
	// ID lasts until the topic's last log is deleted.
	ID ids.ID `json:"id"`
	// Partitions never falls. A partition that has no log is empty.
	Partitions int64 `json:"partitions"`
	Deleted    bool  `json:"deleted,omitempty"`
	// Stored is false for a topic that has no record yet. Number is then that of
	// the deleted topic before it, or 0.
	Stored bool `json:"-"`
}

// Exists reports whether there is a topic, with or without a record.
func (t Topic) Exists() bool { return !t.ID.IsZero() && !t.Deleted }

// Counts reports whether the bucket's record of the topic includes a partition.
func (t Topic) Counts(partition int32) bool {
	return t.Stored && !t.Deleted && int64(partition) < t.Partitions
}

// CanUseID reports whether a new log may have the topic's ID in its keys. before
// is the newest state of the log's name, or nil. A partition that is created again
// may not, because any sidecar removes the segments of an id that was deleted.
func (t Topic) CanUseID(before *State) bool {
	return before == nil || before.Identity != t.ID && !before.HasDeleted(t.ID)
}
