package catalog

import (
	"context"
	"errors"
	"fmt"
	"slices"
	"strconv"
	"strings"

	"github.com/tiercel/tiercel/internal/envelope"
	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/store"
)

// StateFormat is that of a hosted log's state.
var StateFormat = envelope.Format{Name: "hosted log state", Version: 1, MaxBytes: 8 << 20}

// ErrConflict means that a state was not written, or is not the newest.
var ErrConflict = errors.New("the log's state has moved on")

const (
	hostedDir = "hosted"
	// keptStates leaves an older state to fall back on if the newest is damaged.
	keptStates = 2
	// stateReadAttempts is how often a reader starts again because the newest state was pruned.
	stateReadAttempts = 3
)

// LogState is what the bucket knows of a hosted log. States form a numbered
// series, each created only if absent, so two writers cannot both go on.
type LogState struct {
	Number int64 `json:"number"`
	// WriteID lets a writer know its own write after a crash or a lost reply.
	WriteID ids.ID `json:"write_id"`
	TopicID ids.ID `json:"topic_id"`
	Owner   string `json:"owner"`
	// Epochs gains one with each adoption, which sets a former owner's late
	// segments apart.
	Epochs              ids.History       `json:"leader_epochs"`
	StartOffset         int64             `json:"start_offset"`
	HighestTieredOffset int64             `json:"highest_tiered_offset"`
	Overrides           map[string]string `json:"overrides,omitempty"`
	// Retention is the total retention that was in force, from whatever setting.
	Retention Retention `json:"retention"`
	// Deleted lists the latest logs of this name that were deleted.
	Deleted []ids.ID `json:"deleted_topic_ids,omitempty"`
}

// Retention is retention.ms and retention.bytes; -1 is unlimited.
type Retention struct {
	Ms    int64 `json:"ms"`
	Bytes int64 `json:"bytes"`
}

// Live reports whether there is a log. s may be nil.
func (s *LogState) Live() bool { return s != nil && !s.HasDeleted(s.TopicID) }

// HasDeleted reports whether the log with that id was deleted. s may be nil.
func (s *LogState) HasDeleted(topicID ids.ID) bool {
	return s != nil && slices.Contains(s.Deleted, topicID)
}

func statePrefix(name ids.Partition) string {
	return fmt.Sprintf("%s/%s/%d/", name.Topic, hostedDir, name.Number)
}

func stateKey(name ids.Partition, number int64) string {
	return fmt.Sprintf("%s%020d.json", statePrefix(name), number)
}

// stateNumbers ascend.
func (c *Catalog) stateNumbers(ctx context.Context, name ids.Partition) (numbers []int64, err error) {
	err = c.listAll(ctx, statePrefix(name), func(listing store.Listing) {
		for _, object := range listing.Objects {
			digits := strings.TrimSuffix(strings.TrimPrefix(object.Key, statePrefix(name)), ".json")
			if number, err := strconv.ParseInt(digits, 10, 64); err == nil && stateKey(name, number) == object.Key {
				numbers = append(numbers, number)
			}
		}
	})
	return numbers, err
}

// GetState reads and checks the state at one key of the log of that name.
func GetState(ctx context.Context, bucket store.Bucket, name ids.Partition, key string) (*LogState, error) {
	state := new(LogState)
	if err := StateFormat.Get(ctx, bucket, key, state); err != nil {
		return nil, err
	}
	if key != stateKey(name, state.Number) || len(state.Epochs) == 0 || !state.Epochs.Ascends() || state.StartOffset < 0 {
		return nil, errkind.DataLoss.Errorf("%s is damaged: its number, epochs or start offset are impossible", key)
	}
	return state, nil
}

// ReadState returns the newest state of the log of that name, or nil.
func (c *Catalog) ReadState(ctx context.Context, name ids.Partition) (*LogState, error) {
	for range stateReadAttempts {
		numbers, err := c.stateNumbers(ctx, name)
		if err != nil || len(numbers) == 0 {
			return nil, err
		}
		if state, err := GetState(ctx, c.bucket, name, stateKey(name, numbers[len(numbers)-1])); !errors.Is(err, store.ErrNotFound) {
			return state, err
		}
	}
	return nil, errkind.Unavailable.Errorf("the state of %s changes faster than it can be read", name)
}

// CheckState fails with ErrConflict unless number is that of the newest state.
func (c *Catalog) CheckState(ctx context.Context, name ids.Partition, number int64) error {
	numbers, err := c.stateNumbers(ctx, name)
	if err == nil && (len(numbers) == 0 || numbers[len(numbers)-1] != number) {
		return ErrConflict
	}
	return err
}

// WriteState adds a state to the series. After ErrConflict, or any other error,
// ReadState tells whether it was written.
func (c *Catalog) WriteState(ctx context.Context, name ids.Partition, state *LogState) error {
	if err := c.ReadyToWrite(ctx); err != nil {
		return err
	}
	if err := StateFormat.Put(ctx, c.bucket, stateKey(name, state.Number), state); errors.Is(err, store.ErrExists) {
		return ErrConflict
	} else if err != nil {
		return err
	}
	// Old states are pruned, so a stale writer can find its number free.
	numbers, err := c.stateNumbers(ctx, name)
	if err != nil {
		return err
	}
	if len(numbers) == 0 || numbers[len(numbers)-1] != state.Number {
		return ErrConflict
	}
	for _, old := range numbers[:max(len(numbers)-keptStates, 0)] {
		if err := c.bucket.Delete(ctx, store.DeleteRequest{Key: stateKey(name, old)}); err != nil {
			c.options.Log.Debug("an old state is left for the next write to prune", "error", err)
		}
	}
	return nil
}

// SiblingState returns the state of some live hosted log of a topic, or nil.
func (c *Catalog) SiblingState(ctx context.Context, topic string) (*LogState, error) {
	dirs, err := c.listDirs(ctx, topic+"/"+hostedDir+"/")
	const tries = 8
	for _, dir := range dirs[:min(len(dirs), tries)] {
		if number, err := strconv.ParseInt(dir, 10, 32); err == nil {
			if state, err := c.ReadState(ctx, ids.Partition{Topic: topic, Number: int32(number)}); state.Live() || errors.Is(err, store.ErrUnavailable) {
				return state, err
			}
		}
	}
	return nil, err
}

// readStateAndReap also has a pass delete what is left of deleted logs.
func (c *Catalog) readStateAndReap(ctx context.Context, name ids.Partition) (*LogState, error) {
	state, err := c.ReadState(ctx, name)
	if state == nil || c.options.ReadOnly {
		return state, err
	}
	for _, name.TopicID = range state.Deleted {
		summary, err := c.meta.Summary(KeyOf(name, true))
		if err == nil && summary.Segments > 0 {
			err = c.Write(func() error { return c.meta.StartPartitionDelete(summary.Partition) })
			c.options.Writer.Kick()
		}
		if err != nil {
			return nil, err
		}
	}
	return state, nil
}
