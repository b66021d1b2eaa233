package hosted

import (
	"context"
	"flag"
	"fmt"
	"io/fs"
	"os"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/errkind"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/keyring"
	"github.com/tiercel/tiercel/internal/storeclient"
	"github.com/tiercel/tiercel/internal/tail"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	"github.com/tiercel/tiercel/localog"
)

const withTail = "log.remote.tail.ms=60000"

var tailPartitions = flag.Int("tail.partitions", 30, "the larger number of logs with which the tail's requests are counted")

// later moves the tail's clock on.
func (r *rig) later(d time.Duration) {
	now := r.tails.Now().Add(d)
	r.tails.Now = func() time.Time { return now }
	for _, s := range r.allShippers() {
		s.Now = r.tails.Now
	}
}

// tick does what one background pass does for the tail.
func (r *rig) tick() {
	r.t.Helper()
	for _, s := range r.allShippers() {
		require.NoError(r.t, s.refresh(r.ctx))
	}
	require.NoError(r.t, r.scanStates(r.ctx))
	for _, l := range r.All() {
		require.NoError(r.t, l.watch(r.ctx))
	}
	for _, s := range r.allShippers() {
		require.NoError(r.t, s.tidy(r.ctx))
		require.NoError(r.t, s.drain(r.ctx))
	}
}

func (r *rig) tryAppendRemotely(p ids.Partition, value string) error {
	batch := testlog.Batch(0, 0, testlog.FirstTimestamp, []byte(value))
	written, err := r.BeginAppend(r.ctx, p, batch, localog.AppendOptions{}, true)
	if err == nil {
		_, err = written.Wait(r.ctx)
	}
	return err
}

func (r *rig) appendRemotely(values ...string) {
	r.t.Helper()
	for _, value := range values {
		require.NoError(r.t, r.tryAppendRemotely(t0, value))
	}
}

// holding returns the files of the entries and pieces that have a text in them.
func (r *rig) holding(text string) (paths []string) {
	require.NoError(r.t, filepath.WalkDir(r.storeDir, func(path string, _ fs.DirEntry, err error) error {
		if content, _ := os.ReadFile(path); strings.Contains(path, tail.Prefix) && strings.Contains(string(content), text) {
			paths = append(paths, path)
		}
		return err
	}))
	return paths
}

func TestRequestsDoNotGrowWithThePartitions(t *testing.T) {
	for _, partitions := range []int{*tailPartitions / 10, *tailPartitions} {
		t.Run(fmt.Sprint(partitions), func(t *testing.T) {
			r, logs := newRig(t, withTail), make([]ids.Partition, partitions)
			for i := range logs {
				logs[i] = partition(int32(i))
			}
			trickle := func() {
				require.NoError(t, storeclient.InParallel(logs, func(p ids.Partition) error {
					return errOf(r.Append(r.ctx, p, testlog.Batch(0, 0, 0, []byte("trickle")), localog.AppendOptions{Buffered: true}))
				}))
			}
			r.later(0)
			trickle()
			r.tick()
			r.later(time.Minute)
			r.tick()

			// Three minutes, with a record for each log and a pass in every 20 s.
			r.bucket.hook(nil)
			for range 9 {
				trickle()
				r.later(20 * time.Second)
				r.tick()
				for _, l := range r.All() {
					require.Zero(t, l.Status().Overdue)
				}
			}
			puts := r.bucket.count("put", "")
			assert.Equal(t, puts, r.bucket.count("put", "/journal/"))
			assert.LessOrEqual(t, puts, 3*3)
			assert.Equal(t, 9*2, r.bucket.count("", "")-puts, "each pass makes one GET and one LIST")

			r.later(time.Minute)
			r.tick()
			r.bucket.hook(nil)
			r.later(time.Minute)
			r.tick()
			assert.Equal(t, 2, r.bucket.count("", ""), "an idle pass")
			assert.Zero(t, r.bucket.count("put", ""))

			r.bucket.hook(nil)
			for range 4 {
				r.later(time.Hour)
				r.tick()
			}
			assert.Equal(t, partitions, r.bucket.count("put", "/pieces/"))
			assert.Len(t, r.holding("trickle"), partitions, "only the pieces have the records")
			t.Logf("%d partitions: %d journal PUTs in 3 minutes", partitions, puts)

			r.restart()
			r.bucket.hook(nil)
			r.tick()
			r.stop()
			assert.Zero(t, r.bucket.count("put", ""), "an idle sidecar writes nothing, also across a restart")
		})
	}
}

func TestTheTailsCopyGoesWithItsRecords(t *testing.T) {
	for name, remove := range map[string]func(*rig) error{
		"tiered":          func(r *rig) error { r.tier("last"); return nil },
		"records deleted": func(r *rig) error { return errOf(r.DeleteRecords(r.ctx, t0, 4)) },
		"log deleted":     func(r *rig) error { return r.Delete(r.ctx, t0) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, withTail)
			r.appendRemotely("secret 1", "secret 2")
			r.later(time.Hour)
			r.tick()
			r.appendRemotely("secret 3", "secret 4")
			require.NotEmpty(t, r.holding("secret 1"))
			require.NoError(t, remove(r))
			r.tick()
			assert.Empty(t, r.holding("secret"))
		})
	}
}

func TestASharedEntryGoesInAnHour(t *testing.T) {
	r := newRig(t, withTail)
	r.append(t0, "secret")
	r.append(partition(1), "slow")
	r.tick()
	r.later(time.Minute)
	r.tick()
	require.NoError(t, r.Delete(r.ctx, t0))
	r.tick()
	require.Len(t, r.holding("secret"), 1)
	r.later(time.Hour)
	for range 3 {
		r.tick()
	}
	assert.Empty(t, r.holding("secret"))
	assert.EqualValues(t, 1, r.neighbour().adopt(partition(1)))
}

func TestAdoptionBringsBackEntriesAndPieces(t *testing.T) {
	for _, encrypted := range []bool{false, true} {
		t.Run(fmt.Sprint("encrypted ", encrypted), func(t *testing.T) {
			r, path := newRig(t, withTail, keepLocal), filepath.Join(t.TempDir(), "keys")
			require.NoError(t, keyring.Init(path))
			keys, err := keyring.Open(path)
			require.NoError(t, err)
			r.tails.Keyring, r.tails.Encrypt, r.tails.Compress, r.pieceBytes = keys, encrypted, encrypted, 1000
			r.tier("tiered")
			want := []string{"tiered"}
			for i := range 20 {
				want = append(want, strings.Repeat(fmt.Sprint("secret ", i), 30))
				if r.appendRemotely(want[i+1]); i == 10 {
					require.NoError(t, errOf(r.Roll(r.ctx, t0)))
				}
			}
			r.append(t0, "on one disk only")
			require.Positive(t, r.bucket.count("put", "/pieces/"))
			assert.Equal(t, encrypted, len(r.holding("secret")) == 0)

			n := r.neighbour()
			if encrypted {
				require.ErrorContains(t, errOf(n.Adopt(n.ctx, t0, AdoptOptions{SkipDamaged: true})), "keyring is not set")
				n.tails.Keyring = keys
			}
			adopted, err := n.Adopt(n.ctx, t0, AdoptOptions{})
			require.NoError(t, err)
			assert.Equal(t, []int64{1, 21, 21}, []int64{adopted.RecoveredFrom, adopted.RecoveredUntil, adopted.End})
			assert.Equal(t, r.id, adopted.FormerOwner)
			assert.WithinDuration(t, time.Now(), adopted.FormerWrite, time.Minute)
			assert.Equal(t, want, n.stored())
			assert.Empty(t, r.holding(`"block"`), "the adopter removes the former owner's copy")
			require.ErrorContains(t, r.tryAppendRemotely(t0, "too late"), "another writer has taken over")
		})
	}
}

func TestAFenceStopsABusyOwnerOnlyForItsLog(t *testing.T) {
	r := newRig(t, withTail)
	r.appendRemotely("first")
	n, acknowledged, races := r.neighbour(), int64(1), 0
	// The owner takes every number that the adopter goes for at first, and trims what it can.
	n.bucket.hook(func(_ context.Context, q request) error {
		if q.is("put", "/journal/") && races < 2 {
			for range 3 {
				if r.tryAppendRemotely(t0, "racing") == nil {
					acknowledged++
				}
			}
			races++
		}
		return nil
	})
	n.tails.InParallel = (&world{}).tailOptions().InParallel
	assert.Equal(t, n.adopt(t0), acknowledged)
	assert.Greater(t, acknowledged, int64(3))
	require.ErrorContains(t, r.tryAppendRemotely(t0, "too late"), "another writer has taken over")
	require.NoError(t, r.tryAppendRemotely(partition(1), "another log"))
}

func TestAnAdoptionThatStopsAfterItsFenceLosesNothing(t *testing.T) {
	r := newRig(t, withTail)
	r.appendRemotely("a", "b")
	n := r.neighbour()
	n.bucket.fail("put", "manifest.json")
	require.Error(t, errOf(n.Adopt(n.ctx, t0, AdoptOptions{})))
	// What it has left looks as it would with other compression.
	leftovers, _ := filepath.Glob(filepath.Join(r.storeDir, "t/*/0/*/segment.log"))
	require.Len(t, leftovers, 1)
	r.flip(leftovers[0], 0, 1)
	r.later(time.Hour)
	r.tick()
	r.tick()
	require.ErrorContains(t, r.tryAppend(t0, "fenced"), "another writer has taken over")
	r.restart()
	require.ErrorContains(t, r.tryAppend(t0, "still fenced"), "another writer has taken over")
	assert.EqualValues(t, 2, r.adopt(t0))
	r.tier("c")
	assert.Equal(t, []string{"a", "b", "c"}, r.stored())
}

func TestARestoredDiskDoesNotReuseOffsetsThatTheTailHas(t *testing.T) {
	r := newRig(t, withTail)
	r.appendRemotely("a")
	restore := r.backUp()
	r.appendRemotely("b")
	restore()
	// With the store down it takes another record at that offset, so the ends alone show nothing.
	r.health.Observe(errOutage)
	r.append(t0, "other")
	r.bucket.fail("", "")
	r.restart()
	require.ErrorContains(t, errOf(r.Append(r.ctx, t0, nil, localog.AppendOptions{})), "no batches")
	r.bucket.hook(nil)
	require.ErrorContains(t, r.tryAppendRemotely(t0, "c"), "another writer has taken over")
	assert.EqualValues(t, 2, r.adopt(t0))
	assert.Equal(t, []string{"a", "b"}, r.stored())
}

func TestACopyOfADiskCannotTierOverTheTail(t *testing.T) {
	r := newRig(t, withTail)
	r.appendRemotely("a")
	twin := r.neighbour(withTail)
	twin.stop()
	r.stop()
	require.NoError(t, os.CopyFS(filepath.Join(twin.dataDir, "logs/t-0"), os.DirFS(filepath.Join(r.dataDir, "logs/t-0"))))
	twin.id = r.id
	twin.start()
	twin.tick()
	twin.seal("other")
	r.start()
	r.appendRemotely("b")
	require.ErrorContains(t, twin.pass(t0), "another writer has taken over")
	n := r.neighbour()
	n.adopt(t0)
	assert.Equal(t, []string{"a", "b"}, n.stored())
}

func TestDamageInATailIsGivenUpOnlyWhenAsked(t *testing.T) {
	for name, damage := range map[string]func(r *rig, path string){
		"a record": func(r *rig, path string) { r.flip(path, 65, 1) },
		"an index": func(r *rig, path string) { r.flip(path, 100, 1) },
		"lost":     func(r *rig, path string) { require.NoError(r.t, os.Remove(path)) },
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t, withTail)
			r.appendRemotely("sound", "damaged", "after")
			damage(r, r.holding("damaged")[0])
			n := r.neighbour()
			_, err := n.Adopt(n.ctx, t0, AdoptOptions{})
			require.True(t, errkind.DataLoss.Has(err), err)
			require.ErrorContains(t, err, "--skip-damaged")
			adopted, err := n.Adopt(n.ctx, t0, AdoptOptions{SkipDamaged: true})
			require.NoError(t, err)
			assert.Error(t, adopted.Skipped)
			assert.Equal(t, []string{"sound"}, n.stored())
		})
	}
}

func TestAFormerOwnersLateCopyDeletesNoNewRecords(t *testing.T) {
	r := newRig(t, withTail, keepLocal)
	r.appendRemotely("a")
	r.seal("given up", "given up")
	n := r.neighbour("log.local.retention.bytes=0")
	r.bucket.once("put", "segment.log", func() { require.EqualValues(t, 1, n.adopt(t0)) })
	require.Error(t, r.pass(t0))
	n.tier("b")
	assert.Equal(t, []string{"a", "b"}, n.stored())
	require.NoError(t, errOf2(n.catalog.Survey(n.ctx, t0)))
	for e, err := range n.find(t0).extents(n.ctx) {
		require.NoError(t, err)
		assert.EqualValues(t, 1, e.NextOffset, "the oldest segment ends where the adoption began")
		break
	}
}

func errOf2[A, B any](_ A, _ B, err error) error { return err }

func TestAnAdoptionWithoutAFenceIsFoundByTheSlowCheck(t *testing.T) {
	r := newRig(t, withTail)
	r.appendRemotely("a")
	state := r.find(t0).state().AdoptedAt(0)
	state.Number, state.WriteID, state.Owner = state.Number+1, ids.NewID(), "an earlier release"
	require.NoError(t, r.catalog.WriteState(r.ctx, t0, &state))
	r.tick()
	require.ErrorContains(t, r.tryAppend(t0, "b"), "another writer has taken over")
}

func TestAdoptAllResumesAndAsksWhichOwner(t *testing.T) {
	r := newRig(t, withTail)
	for number := range int32(3) {
		require.NoError(t, r.tryAppendRemotely(partition(number), "a"))
	}
	r.neighbour().append(ids.Partition{Topic: "other"}, "a")
	n := r.neighbour()
	adoptAll := func(wanted Selection) (outcomes []string, err error) {
		err = n.AdoptAll(n.ctx, wanted, AdoptOptions{}, func(one Adoption, total int) error {
			outcomes = append(outcomes, fmt.Sprint(one.Partition, " of ", total, ": ", one.End, " ", one.Err == nil))
			return nil
		})
		return outcomes, err
	}
	require.ErrorContains(t, errOf(adoptAll(Selection{})), r.id+`" has 3`)
	require.True(t, errkind.NotFound.Has(errOf(adoptAll(Selection{Owner: ids.NewID().String()}))))
	require.True(t, errkind.NotFound.Has(errOf(adoptAll(Selection{Topic: "absent"}))))

	n.bucket.fail("put", "t/hosted/1/")
	outcomes, err := adoptAll(Selection{Owner: r.id})
	require.NoError(t, err)
	assert.Equal(t, []string{"t-0 of 3: 1 true", "t-1 of 3: 0 false", "t-2 of 3: 1 true"}, outcomes)
	assert.Equal(t, 1, len(r.holding("fenced")), "one fence serves all")
	n.bucket.hook(nil)
	for _, want := range [][]string{{"t-1 of 1: 1 true"}, nil} {
		outcomes, err = adoptAll(Selection{Owner: r.id})
		require.NoError(t, err)
		assert.Equal(t, want, outcomes)
	}
}
