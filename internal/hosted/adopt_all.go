package hosted

import (
	"cmp"
	"context"
	"fmt"
	"maps"
	"slices"
	"strings"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/hosted/logstate"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/remote/catalog"
	"github.com/tiercel/tiercel/internal/tail"
)

// adoptedTogether is how many logs share a fence. They take appends before the next ones are begun.
const adoptedTogether = 128

// Selection chooses the logs of one topic, of one former owner, or both. With neither, it
// chooses all logs that this sidecar lacks, provided that they have one owner.
type Selection struct{ Topic, Owner string }

// AdoptAll adopts the chosen logs that this sidecar does not own yet, and so resumes a call that was cut short.
// It tells report each log's outcome, and how many there are. One log's failure does not stop the others.
func (ls *Logs) AdoptAll(
	ctx context.Context, wanted Selection, options AdoptOptions, report func(one Adoption, total int) error,
) error {
	if err := ls.catalog.Writable(); err != nil {
		return err
	}
	logs, err := ls.choose(ctx, wanted)
	if err != nil {
		return err
	}
	a := ls.newAdopter(options)
	a.wholeOwner = wanted.Topic == ""
	for some := range slices.Chunk(logs, adoptedTogether) {
		done, err := a.adoptTogether(ctx, some)
		for _, one := range done {
			err = cmp.Or(err, ctx.Err(), report(one, len(logs)))
		}
		if err != nil {
			return err
		}
	}
	a.sweep(ctx)
	return nil
}

// choose returns logs in order. It includes one whose state cannot be read, so that its adoption says why.
func (ls *Logs) choose(ctx context.Context, wanted Selection) (chosen []ids.Partition, err error) {
	names, err := ls.catalog.AllHostedNames(ctx, wanted.Topic)
	if err != nil {
		return nil, err
	}
	for _, s := range ls.allShippers() {
		if err := s.withLock(ctx, func() error { return s.Refresh(ctx) }); err != nil {
			return nil, err
		}
	}
	states, unusable := make([]*logstate.State, len(names)), make([]bool, len(names))
	err = ls.tails.InParallel(len(names), func(i int) (err error) {
		states[i], err = ls.catalog.ReadState(ctx, names[i])
		if unusable[i] = catalog.Unusable(err); unusable[i] {
			return nil
		}
		return err
	})
	if err != nil {
		return nil, err
	}
	owners, matches := map[string]int{}, 0
	for i, state := range states {
		if !unusable[i] && (!state.Live() || wanted.Owner != "" && state.Owner != wanted.Owner) {
			continue
		}
		if matches++; unusable[i] {
			chosen = append(chosen, names[i])
		} else if !ls.stillOwns(ctx, names[i], state) {
			chosen = append(chosen, names[i])
			owners[state.Owner]++
		}
	}
	switch {
	case matches == 0 && wanted.Owner != "":
		return nil, ls.checkHasWritten(ctx, wanted.Owner)
	case matches == 0 && wanted.Topic != "":
		return nil, errkind.NotFound.Errorf("the store has no hosted log of topic %s", wanted.Topic)
	case matches == 0:
		return nil, errkind.NotFound.Errorf("the store has no hosted log: check store.url")
	case wanted == Selection{} && len(owners) > 1:
		var counts []string
		for _, owner := range slices.Sorted(maps.Keys(owners)) {
			counts = append(counts, fmt.Sprintf("%.40q has %d", owner, owners[owner]))
		}
		return nil, errkind.Precondition.Errorf("the logs have several owners, some of which may be running, "+
			"so name the one that is lost with --owner: %.2000s", strings.Join(counts, ", "))
	}
	return chosen, nil
}

// checkHasWritten tells an owner whose logs have all been adopted from a name that is mistyped.
func (ls *Logs) checkHasWritten(ctx context.Context, owner string) error {
	journal := tail.Open(journalID(owner), ls.tails)
	if err := journal.Load(ctx); err != nil || journal.News() > 0 {
		return err
	}
	return errkind.NotFound.Errorf("sidecar %.40q owns no hosted log in the store", owner)
}

// stillOwns reports whether the local log of a name is the one that a state describes, and takes appends.
func (ls *Logs) stillOwns(ctx context.Context, name ids.Partition, state *logstate.State) bool {
	l, err := ls.Hosted(name)
	if l == nil || err != nil || tailOf(name, l.state()) != tailOf(name, state) {
		return false
	}
	if !l.checkedOnce.Load() || !state.Journal.IsZero() && l.joined() == nil {
		err = l.withLock(ctx, l.checkOwnership)
	}
	return err == nil && !l.gone()
}
