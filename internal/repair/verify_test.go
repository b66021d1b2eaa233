package repair

import (
	"context"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

func (r *rig) verify(deep bool) VerifyReport {
	report, err := r.Verify(r.t.Context(), VerifyOptions{Deep: deep})
	require.NoError(r.t, err)
	return report
}

func keysOf(findings []Finding) (keys []string) {
	for _, f := range findings {
		keys = append(keys, f.Key)
	}
	return keys
}

func TestVerifyNamesEveryDamagedObjectAndWritesNothing(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	var dirs []string
	for from := int64(0); from < 140; from += 20 {
		dirs = append(dirs, r.put(batches(0, from, from+20), index(pb.IndexType_INDEX_TYPE_OFFSET, make([]byte, 8))).Dir())
	}
	var done, total int64
	report, err := r.Verify(t.Context(), VerifyOptions{Deep: true, Progress: func(d, t int64) { done, total = d, t }})
	require.NoError(t, err)
	size := int64(len(batches(0, 0, 140)))
	require.Equal(t, VerifyReport{Partitions: 1, Segments: 7, Bytes: size, Damaged: []Finding{}, Unchecked: []Finding{}}, report)
	require.Equal(t, []int64{size, size}, []int64{done, total})

	shallow := []string{dirs[0] + "segment.log", dirs[0] + "indexes", dirs[1] + "segment.log", dirs[2] + "manifest.json", events.Prefix()}
	require.NoError(t, os.Remove(r.path(shallow[0])))
	require.NoError(t, os.Remove(r.path(shallow[1])))
	require.NoError(t, os.Truncate(r.path(shallow[2]), 100))
	flip(t, r.path(shallow[3]), 100)
	deep := []string{dirs[3] + "segment.log", dirs[4] + "indexes", dirs[5] + "segment.log", dirs[5] + "indexes"}
	for i, position := range []int{-1, -1, 700, 0} {
		flip(t, r.path(deep[i]), position)
	}
	before := tree(t, r.dir)
	assert.ElementsMatch(t, shallow, keysOf(r.verify(false).Damaged))
	report = r.verify(true)
	assert.ElementsMatch(t, slices.Concat(shallow, deep), keysOf(report.Damaged))
	assert.Empty(t, report.Unchecked)
	for _, f := range report.Damaged {
		assert.Contains(t, f.Message, f.Key)
	}
	assert.Equal(t, before, tree(t, r.dir))
}

func TestVerifyFollowsOffsets(t *testing.T) {
	t.Parallel()
	for name, c := range map[string]struct {
		fill func(*rig)
		want []string
	}{
		"overlapping leaders": {fill: func(r *rig) {
			r.put(batches(0, 0, 30))
			r.put(slices.Concat(batches(0, 10, 20), batches(1, 20, 40)))
		}},
		"a gap": {func(r *rig) { r.put(batches(0, 0, 10)); r.put(batches(0, 20, 30)) }, []string{"offsets 10 to 19"}},
		"a gap that only a lost epoch covers": {func(r *rig) {
			r.put(batches(0, 0, 40))
			r.put(batches(1, 10, 20))
			r.put(batches(1, 30, 40))
		}, []string{"offsets 20 to 29"}},
		"a compacted partition": {fill: func(r *rig) {
			r.put(slices.Concat(batches(0, 0, 2), batches(0, 8, 10)))
			r.put(batches(0, 20, 30))
		}},
		"a hosted log that starts within a segment": {fill: func(r *rig) { r.putHosted(batches(0, 10, 20)); r.putState(1, 15, 19) }},
		"a hosted log with nothing tiered":          {fill: func(r *rig) { r.putState(1, 0, -1) }},
		"a hosted log without its ends": {
			func(r *rig) { r.putHosted(batches(0, 10, 20)); r.putState(1, 5, 29) }, []string{"offsets 5 to 9", "offsets 20 to 29"},
		},
		"a hosted log without segments": {func(r *rig) { r.putState(1, 0, 9) }, []string{"offsets 0 to 9"}},
		"a hosted log without a state":  {func(r *rig) { r.putHosted(batches(0, 0, 10)) }, []string{"events/hosted/0/ has no state"}},
		"damaged states": {func(r *rig) {
			r.putHosted(batches(0, 0, 10))
			flip(r.t, r.path(r.putState(1, 0, -1)), 60)
			flip(r.t, r.path(r.putState(2, 0, 9)), 60)
		}, []string{"01.json is damaged", "02.json is damaged"}},
	} {
		t.Run(name, func(t *testing.T) {
			r := newRig(t)
			c.fill(r)
			report := r.verify(false)
			require.Len(t, report.Damaged, len(c.want), "%+v", report)
			for i, want := range c.want {
				assert.Contains(t, report.Damaged[i].Message, want)
			}
			assert.Equal(t, len(c.want) == 0, report.Sound())
			assert.EqualValues(t, 1, report.Partitions)
		})
	}
}

func TestVerifyTellsIgnoranceFromDamage(t *testing.T) {
	t.Parallel()
	r := newRig(t, "store.encryption.keyring="+filepath.Join(t.TempDir(), "absent"))
	keys, setting := newKeyring(t)
	r.uploader.Keyring, r.uploader.Compression = keys, segment.CompressionZstd
	r.put(batches(0, 0, 20))
	middle := r.put(batches(0, 20, 40))
	r.put(batches(0, 40, 60))
	requireUnchecked := func(report VerifyReport, cause string) {
		t.Helper()
		require.Empty(t, report.Damaged)
		require.False(t, report.Sound())
		require.Contains(t, report.Unchecked[0].Message, cause)
	}
	require.True(t, r.verify(false).Sound())
	requireUnchecked(r.verify(true), "store.encryption.keyring")
	_, other := newKeyring(t)
	r.Store = openStore(t, "store.url=file://"+r.dir, other)
	requireUnchecked(r.verify(true), "lacks")
	r.Store = openStore(t, "store.url=file://"+r.dir, setting)
	require.True(t, r.verify(true).Sound())

	sound := r.bucket
	for _, failure := range []error{store.ErrDenied, store.ErrUnavailable} {
		for n := 0; ; n++ {
			failed := false
			r.bucket = failFrom(sound, n, failure, &failed)
			report, err := r.Verify(t.Context(), VerifyOptions{Deep: true})
			require.Empty(t, report.Damaged)
			require.Equal(t, failed, err != nil || !report.Sound(), "request %d", n)
			if !failed {
				break
			}
		}
	}
	r.bucket = sound
	require.NoError(t, os.WriteFile(r.path(middle.Dir()+"manifest.json"), []byte(`{"version":99}`), 0o600))
	requireUnchecked(r.verify(false), "upgrade Tiercel")
}

func TestVerifyIsNotMisledByWorkInProgress(t *testing.T) {
	t.Parallel()
	for n, crossed := 0, true; crossed; n++ {
		r := newRig(t)
		first, second := r.putHosted(batches(0, 0, 4)), r.putHosted(batches(0, 4, 8))
		r.putState(1, 0, 7)
		crossed = false
		r.bucket = atRequest(r.bucket, n, func() {
			crossed = true
			r.putHosted(batches(0, 8, 12))
			r.putState(2, 8, 11)
			r.delete(first)
			r.delete(second)
		})
		report := r.verify(true)
		require.True(t, report.Sound(), "request %d: %+v", n, report)
	}
}

// shuffled lists one object in each page, by name and only then by directory.
type shuffled struct{ store.Bucket }

func (s shuffled) List(ctx context.Context, request store.ListRequest) (store.Listing, error) {
	if request.Prefix != "" {
		return s.Bucket.List(ctx, request)
	}
	all, err := s.Bucket.List(ctx, store.ListRequest{})
	slices.SortStableFunc(all.Objects, func(a, b store.Object) int { return strings.Compare(filepath.Base(a.Key), filepath.Base(b.Key)) })
	at, _ := strconv.Atoi(request.Token)
	if at+1 < len(all.Objects) {
		all.Next = strconv.Itoa(at + 1)
	}
	all.Objects = all.Objects[at : at+1]
	return all, err
}

func TestListingsOutOfOrderShowNeitherDamageNorLeftovers(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.put(batches(0, 0, 10))
	r.put(batches(0, 10, 20))
	r.bucket = shuffled{r.bucket}
	report := r.verify(true)
	require.True(t, report.Sound(), "%+v", report)
	require.EqualValues(t, 2, report.Segments)
	require.Empty(t, r.gc(0, false).Leftovers)
}

func TestVerifyKeepsToItsFilter(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	for _, p := range []ids.Partition{{Topic: "a", Number: 1}, {Topic: "a", Number: 10}, {Topic: "ab", Number: 1}} {
		p.TopicID = ids.NewID()
		src, _ := sourceOf(p, batches(0, 0, 2))
		require.NoError(t, r.copy(t.Context(), r.writable, src))
	}
	for want, options := range []VerifyOptions{{Topic: "a", Partition: new(int32(2))}, {Topic: "a", Partition: new(int32(1))}, {Topic: "a"}, {}} {
		report, err := r.Verify(t.Context(), options)
		require.EqualValues(t, want, report.Segments)
		require.Equal(t, want == 0, err != nil, "%v", err)
	}
}

func TestOpenCreatesNothing(t *testing.T) {
	t.Parallel()
	dir := filepath.Join(t.TempDir(), "data")
	static, err := config.Load(config.Sources{Set: []string{"data.dir=" + dir}})
	require.NoError(t, err)
	_, err = Open(t.Context(), static.Config())
	require.ErrorContains(t, err, "there is no store at")
	require.NoDirExists(t, dir)
}
