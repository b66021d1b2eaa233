package tail

import (
	"context"
	"encoding/json"
	"errors"
	"slices"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/store"
)

const (
	// claimAttempts is how often a writer tries for a number, each time further ahead of a busy owner.
	claimAttempts = 8
	firstLead     = 4
	// maxGap is more than any run of failed claims leaves. A longer gap follows the removal of an entry by hand.
	maxGap = 4096
)

// Append writes the entry that fill puts together, unless that is empty. If another writer has
// taken the number, Append reads why, and calls fill again with a new draft. After an error the
// entry may still have been written.
func (j *Journal) Append(ctx context.Context, fill func(*Draft) error) error {
	if j.pending != nil {
		if _, err := j.putPending(ctx); err != nil {
			return err
		}
	}
	for range claimAttempts {
		if j.next == 0 {
			number, err := j.claim(ctx, filler)
			if err != nil {
				return err
			}
			j.next = number + 1
		}
		d := j.newDraft(j.key(j.next))
		if err := fill(d); err != nil || d.empty() {
			d.free()
			return err
		}
		j.mu.Lock()
		d.index.Honours = slices.Clone(j.honours)
		j.mu.Unlock()
		if err := d.finish(); err != nil {
			return err
		}
		j.pending = d
		if written, err := j.putPending(ctx); written || err != nil {
			return err
		}
	}
	return j.contended()
}

// putPending is repeated with the same bytes until the outcome is known. Other bytes could land in
// the number after the first attempt's entry was trimmed, where no adopter would look for them.
func (j *Journal) putPending(ctx context.Context) (written bool, _ error) {
	d := j.pending
	err := j.put(ctx, d.key, d.body, true)
	if errors.Is(err, store.ErrExists) {
		return j.reload(ctx)
	} else if err != nil {
		return false, err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	j.forget(func(e *entry) bool { return e.number == j.next })
	j.add(&entry{number: j.next, size: d.Size(), index: d.index}, j.newest.number)
	j.next, j.pending = j.next+1, nil
	d.free()
	return true, nil
}

// reload follows the news that the next number is taken, and reports whether that is by this process.
func (j *Journal) reload(ctx context.Context) (own bool, _ error) {
	if err := j.Load(ctx); err != nil {
		return false, err
	}
	j.mu.Lock()
	defer j.mu.Unlock()
	e := j.entries[j.next]
	own = e != nil && e.Writer == j.writer
	if j.next, j.pending = j.next+1, nil; !own {
		j.next = 0
	}
	return own, nil
}

// Refresh finds any fence that counts, and any entry of another process. It writes nothing,
// and usually makes one request.
func (j *Journal) Refresh(ctx context.Context) error {
	if j.next == 0 {
		return j.Load(ctx)
	}
	body, err := j.Bucket.Get(ctx, store.GetRequest{Key: j.key(j.next), Length: 1})
	if errors.Is(err, store.ErrNotFound) && j.pending == nil {
		return nil
	} else if errors.Is(err, store.ErrNotFound) {
		// The pending entry may have landed and been trimmed, with a fence after it.
		return j.Load(ctx)
	} else if err != nil {
		return err
	}
	body.Close()
	_, err = j.reload(ctx)
	return err
}

// CheckKeys fails if the keyring cannot open what the journal holds of these logs, or the groups' offsets.
func (j *Journal) CheckKeys(ctx context.Context, logs []Log) error {
	if !j.Loaded() {
		if err := j.Load(ctx); err != nil {
			return err
		}
	}
	byKeyID := map[string]*entry{}
	j.mu.Lock()
	need := func(e *entry) {
		if e != nil && e.Encryption != nil {
			byKeyID[e.Encryption.KeyID] = e
		}
	}
	need(j.newestGroups())
	for _, log := range logs {
		for _, run := range j.runs[log] {
			need(run.entry)
		}
	}
	j.mu.Unlock()
	for _, e := range byKeyID {
		if _, err := j.cipherOf(j.key(e.number), e.Encryption); errkind.Precondition.Has(err) {
			return err
		}
	}
	return nil
}

// Fence takes logs from the journal's owner. Once it returns, the owner can add nothing
// to their tails, and all that it has added is loaded.
func (j *Journal) Fence(ctx context.Context, logs []Log) error {
	encoded, err := json.Marshal(index{Fenced: logs})
	if err == nil {
		_, err = j.claim(ctx, appendTrailer(nil, encoded))
	}
	return err
}

// claim writes a fence or a filler that every other writer must meet before it adds an entry.
func (j *Journal) claim(ctx context.Context, body []byte) (int64, error) {
	if !j.Loaded() {
		if err := j.Load(ctx); err != nil {
			return 0, err
		}
	}
	for attempt, lead := 0, int64(0); attempt < claimAttempts; attempt, lead = attempt+1, max(2*lead, firstLead) {
		j.mu.Lock()
		number := j.top + 1 + lead
		j.mu.Unlock()
		putErr := j.put(ctx, j.key(number), body, true)
		if putErr != nil && !errors.Is(putErr, store.ErrExists) {
			return 0, putErr
		}
		if err := j.Load(ctx); err != nil {
			return 0, err
		}
		if putErr != nil {
			continue
		}
		if err := j.fillUpTo(ctx, number); err != nil {
			return 0, err
		}
		// The number may have been free only because it was trimmed. Then the owner is past it, and has not read it.
		j.mu.Lock()
		counts := j.newest.number < number || slices.Contains(j.newest.Honours, number)
		j.mu.Unlock()
		if counts {
			return number, nil
		}
	}
	return 0, j.contended()
}

// fillUpTo takes every free number between the newest entry and a claim. One of them is the owner's next.
func (j *Journal) fillUpTo(ctx context.Context, claimed int64) error {
	var free []int64
	j.mu.Lock()
	for number := max(j.newest.number+1, claimed-maxGap); number < claimed; number++ {
		if j.entries[number] == nil {
			free = append(free, number)
		}
	}
	j.mu.Unlock()
	if len(free) == 0 {
		return nil
	}
	err := j.InParallel(len(free), func(i int) error {
		if err := j.put(ctx, j.key(free[i]), filler, true); !errors.Is(err, store.ErrExists) {
			return err
		}
		return nil
	})
	if err != nil {
		return err
	}
	return j.Load(ctx)
}

func (j *Journal) contended() error {
	return errkind.Unavailable.Errorf("another writer keeps taking the next number of %s", j.Dir())
}
