package sidecar

import (
	"errors"
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/segment"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// mishap is what happens to one step.
type mishap struct {
	// late lets the step take effect first.
	late bool
	// crash fails every later step too, until a restart.
	crash        bool
	loseMetadata bool
}

var mishaps = []mishap{{}, {late: true}, {crash: true}, {late: true, crash: true}, {late: true, crash: true, loseMetadata: true}}

// trial runs a script in which one step goes wrong.
type trial struct {
	*rig
	mishap
	struck, crashed atomic.Bool
}

// must repeats an action, after a restart if need be, until it succeeds.
func (tr *trial) must(action func() error) {
	tr.t.Helper()
	tr.eventually(func(t *assert.CollectT) {
		if tr.crashed.Load() {
			tr.stop()
			if tr.loseMetadata {
				require.NoError(tr.t, os.Remove(filepath.Join(tr.dataDir, "metadata.db")))
			}
			tr.crashed.Store(false)
			tr.start()
		}
		err := action()
		assert.NotContains(tr.t, []codes.Code{codes.DataLoss, codes.AlreadyExists, codes.Internal}, status.Code(err), "%v", err)
		require.NoError(t, err)
	})
}

func (tr *trial) until(what string, condition func() bool) {
	tr.t.Helper()
	tr.must(func() error {
		if !condition() {
			return errors.New("not yet: " + what)
		}
		return nil
	})
}

// collectAll does what gc does with no grace period.
func (tr *trial) collectAll() {
	page, err := segment.NewWalk(tr.bucket, "").Next(tr.ctx)
	require.NoError(tr.t, err)
	for _, found := range page {
		tr.collect(found.ID.Proto())
		require.NoError(tr.t, segment.RemoveScraps(tr.ctx, tr.bucket, found))
	}
}

func copyAndDelete(tr *trial) {
	request := tr.requestFor(twoParts)
	tr.must(func() error { return errOf(tr.tryCopy(tr.ctx, request)) })
	tr.must(func() error {
		got, err := tr.read(tr.ctx, request.Metadata, 5*mib-10, new(int64(20)))
		if err == nil {
			assert.Equal(tr.t, twoParts[5*mib-10:5*mib+10], got)
			assert.Len(tr.t, tr.objects(), 3)
		}
		return err
	})
	remove := func() error {
		return errOf(tr.DeleteSegment(tr.ctx, &pb.DeleteSegmentRequest{SegmentId: request.Metadata.RemoteLogSegmentId}))
	}
	tr.must(remove)
	tr.until("the bucket is empty", func() bool {
		// An intent that had not reached the bucket is lost with the metadata, and the segment is then whole.
		if keys := tr.objects(); tr.loseMetadata && len(keys) == 3 && keys[1] == dirOf(request.Metadata)+segment.ManifestName {
			_ = remove()
		}
		return len(tr.objects()) == 0
	})
}

func hostAndDelete(tr *trial) {
	offsets := func() [3]int64 {
		reply, _ := tr.ListOffsets(tr.ctx, &pb.ListOffsetsRequest{Topic: "t"})
		return [3]int64{reply.GetLogStartOffset(), reply.GetLocalLogStartOffset(), reply.GetLogEndOffset()}
	}
	for n := range 2 {
		tr.must(func() error { return tr.tryProduce("t", hundred(n)) })
		tr.must(func() error { return errOf(tr.Roll(tr.ctx, &pb.RollRequest{Topic: "t"})) })
		tr.until("the segment is only remote", func() bool { return offsets()[1] == hundred(n).End() })
	}
	tr.must(func() error {
		return errOf(tr.DeleteRecords(tr.ctx, &pb.DeleteRecordsRequest{Topic: "t", BeforeOffset: 100}))
	})
	tr.until("one segment is left", func() bool { return len(tr.manifests()) == 1 })
	tr.must(func() error {
		f := tr.fetchOne(tr.t, "t", 100, 0)
		if f.err == nil {
			assert.Equal(tr.t, hundred(1).Bytes(), f.batches)
			assert.Equal(tr.t, [3]int64{100, 200, 200}, offsets())
		}
		return f.err
	})
	tr.must(func() error { return errOf(tr.DeleteLog(tr.ctx, &pb.DeleteLogRequest{Topic: "t"})) })
	tr.until("the bucket is empty", func() bool {
		if tr.loseMetadata && len(tr.manifests()) == 0 {
			tr.collectAll()
		}
		return len(tr.objects()) == 0
	})
}

func (tr *trial) manifests() []string {
	paths, _ := filepath.Glob(filepath.Join(tr.storeDir, "t/*/0/*", segment.ManifestName))
	return paths
}

// runTrial reports whether the script was long enough to reach the step.
func runTrial(t *testing.T, script func(*trial), at int64, m mishap) (struck bool) {
	t.Run(fmt.Sprintf("step %d %+v", at, m), func(t *testing.T) {
		tr := &trial{rig: newRig(t), mishap: m}
		var count atomic.Int64
		tr.steps.set(func(s step) error {
			// The endless crawl would make the number of steps depend on time.
			if tr.crashed.Load() {
				return errOutage
			} else if s.op == "list" && s.key == "" || count.Add(1) != at {
				return s.do()
			}
			if m.late {
				_ = s.do()
			}
			t.Log("struck", s.op, s.key)
			tr.struck.Store(true)
			tr.crashed.Store(m.crash)
			return errOutage
		})
		script(tr)
		struck = tr.struck.Load()
	})
	return struck
}

func eachScript(t *testing.T, run func(t *testing.T, script func(*trial))) {
	for name, script := range map[string]func(*trial){"copy and delete": copyAndDelete, "host and delete": hostAndDelete} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			run(t, script)
		})
	}
}

func TestSomeStepsFailOrCrash(t *testing.T) {
	t.Parallel()
	eachScript(t, func(t *testing.T, script func(*trial)) {
		random := rand.New(rand.NewPCG(1, 2))
		for at := int64(1); runTrial(t, script, at, mishaps[random.IntN(len(mishaps))]); {
			at += 1 + random.Int64N(12)
		}
	})
}

func TestLargeEveryStepFailsOrCrashes(t *testing.T) {
	if testing.Short() {
		t.Skip("takes a minute")
	}
	for _, m := range mishaps {
		t.Run(fmt.Sprintf("%+v", m), func(t *testing.T) {
			t.Parallel()
			eachScript(t, func(t *testing.T, script func(*trial)) {
				at := int64(1)
				for runTrial(t, script, at, m) {
					at++
				}
				assert.Greater(t, at, int64(25))
			})
		})
	}
}
