package sidecar

import (
	"context"
	"errors"
	"fmt"
	"os"
	"path/filepath"
	"strings"
	"sync/atomic"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/metadata"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
	"github.com/tiercel/tiercel/store"
)

// twoParts is a segment that takes a multipart upload.
var twoParts = sized(0, 5.5).Bytes()

func (r *rig) requestFor(log []byte) *pb.CopySegmentRequest {
	return &pb.CopySegmentRequest{LogPath: r.writeLog("t", 0, log), Metadata: &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: newID("t")}}
}

func (r *rig) copyLater(ctx context.Context, request *pb.CopySegmentRequest) <-chan error {
	outcome := make(chan error, 1)
	go func() { outcome <- errOf(r.tryCopy(ctx, request)) }()
	return outcome
}

func (r *rig) collect(given *pb.RemoteLogSegmentId) {
	id, _ := ids.ParseSegmentID(given)
	assert.NoError(r.t, errOf(segment.Collect(r.ctx, r.bucket, id)))
}

// eachCoding runs a test on plain, compressed and encrypted segments.
func eachCoding(t *testing.T, test func(t *testing.T, r *rig), settings ...string) {
	t.Parallel()
	for _, coding := range []string{"plain", "zstd", "zstd and encrypted"} {
		t.Run(coding, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, settings...)
			if coding != "plain" {
				r.restart("store.compression=zstd")
			}
			if coding == "zstd and encrypted" {
				r.encrypt()
			}
			test(t, r)
		})
	}
}

func TestACopyGoesOnFromThePartsThatTheStoreHas(t *testing.T) {
	eachCoding(t, func(t *testing.T, r *rig) {
		request := r.requestFor(twoParts)
		r.steps.fail(errOutage, func(s step) bool { return s.is("part", "#2") })
		requireCode(t, codes.Unavailable, errOf(r.tryCopy(r.ctx, request)))
		assert.Equal(t, metadata.CopyStarted, r.list(t, "t")[0].State)
		assert.Contains(t, r.status(t, "t").LastError, "injected")
		requireCode(t, codes.NotFound, errOf(r.read(r.ctx, request.Metadata, 0, nil)))

		r.restart()
		r.steps.set(nil)
		request.Metadata.SegmentSizeInBytes = int64(len(twoParts))
		m, err := r.upload(request.Metadata, twoParts)
		require.NoError(t, err)
		assert.Equal(t, []int{0, 0, 1}, []int{r.steps.count("create", ""), r.steps.count("part", "#1"), r.steps.count("part", "#2")})
		r.requireContent(m, twoParts)
		assert.Len(t, r.objects(), 3)
	}, "store.upload.concurrency=1")
}

func TestAResumeThatFindsTheSourceChangedStartsAgain(t *testing.T) {
	eachCoding(t, func(t *testing.T, r *rig) {
		request := r.requestFor(twoParts)
		r.steps.fail(errOutage, func(s step) bool { return s.is("part", "#2") })
		requireCode(t, codes.Unavailable, errOf(r.tryCopy(r.ctx, request)))
		r.steps.set(nil)
		other := sized(0, 5.5)
		other.Epoch = 1
		require.NoError(t, os.WriteFile(request.LogPath, other.Bytes(), 0o600))
		m, err := r.tryCopy(r.ctx, request)
		require.NoError(t, err)
		r.requireContent(m, other.Bytes())
		assert.Len(t, r.objects(), 3)
	}, "store.upload.concurrency=1")
}

func TestTheSameCopyTwiceAtOnceWithOneCancelled(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	request := r.requestFor(twoParts)
	arrived, release := r.steps.hold(func(s step) bool { return s.is("part", "#2") })
	ctx, cancel := context.WithCancel(r.ctx)
	first := r.copyLater(ctx, request)
	<-arrived
	second := r.copyLater(r.ctx, request)
	r.eventually(func(t *assert.CollectT) {
		reply, err := r.GetStatus(r.ctx, &pb.GetStatusRequest{})
		require.NoError(t, err)
		require.Len(t, reply.Copies, 2)
		assert.EqualValues(t, 5*mib, reply.Copies[0].BytesDone)
	})
	cancel()
	requireCode(t, codes.Canceled, <-first)
	release()
	require.NoError(t, <-second)
	r.collect(request.Metadata.RemoteLogSegmentId)
	r.requireContent(request.Metadata, twoParts)
	assert.Len(t, r.objects(), 3)
}

func TestAStuckOrPanickingWorkerHoldsUpNoOtherPartition(t *testing.T) {
	t.Parallel()
	r := newRig(t, withoutTail)
	var broken atomic.Bool
	broken.Store(true)
	retry := make(chan struct{})
	r.steps.set(func(s step) error {
		switch {
		case s.is("part", "#1") && s.key[:6] == "panics" && broken.Swap(false):
			panic("injected")
		case s.op == "complete" && s.key[:6] == "panics":
			<-retry
		case s.op == "part" && s.key[:6] == "stalls":
			<-s.ctx.Done()
			return s.ctx.Err()
		}
		return s.do()
	})
	for _, topic := range []string{"panics", "stalls", "healthy"} {
		r.produce(topic, sized(0, 5.5))
		r.roll(topic)
	}
	r.awaitTiered("healthy", 1)
	r.eventually(func(t *assert.CollectT) { assert.Contains(t, r.status(t, "panics").LastError, "panic: injected") })
	close(retry)
	r.awaitTiered("panics", 1)
	assert.EqualValues(t, 1, r.status(t, "stalls").LagSegments)
	r.steps.set(nil)
	r.restart()
	r.awaitTiered("stalls", 1)
	assert.Len(t, r.objects(), 9)
}

func TestCompletingAnUploadGoesWrong(t *testing.T) {
	eachCoding(t, func(t *testing.T, r *rig) {
		once := func(fault func(step) error) {
			var done atomic.Bool
			r.steps.set(func(s step) error {
				if s.op == "complete" && !done.Swap(true) {
					return fault(s)
				}
				return s.do()
			})
		}
		expired := r.requestFor(twoParts)
		once(func(s step) error {
			id, _ := ids.ParseSegmentID(expired.Metadata.RemoteLogSegmentId)
			return errors.Join(segment.DropUploads(r.ctx, r.bucket, id), s.do())
		})
		require.NoError(t, errOf(r.tryCopy(r.ctx, expired)))
		assert.Equal(t, 2, r.steps.count("create", ""))
		r.requireContent(expired.Metadata, twoParts)

		retried := r.requestFor(twoParts)
		once(func(s step) error { return errors.Join(s.do(), s.do()) })
		require.NoError(t, errOf(r.tryCopy(r.ctx, retried)))
		assert.Equal(t, []int{1, 1}, []int{r.steps.count("create", ""), r.steps.count("get", segment.DataName)}, "the object is proved, not sent again")
		r.requireContent(retried.Metadata, twoParts)

		taken := r.requestFor(twoParts)
		foreign := make([]byte, len(twoParts))
		once(func(s step) error {
			return errors.Join(os.WriteFile(r.path(taken.Metadata, segment.DataName), foreign, 0o600), s.do())
		})
		for range 2 {
			requireCode(t, codes.AlreadyExists, errOf(r.tryCopy(r.ctx, taken)))
		}
		assert.NoFileExists(t, r.path(taken.Metadata, segment.ManifestName))
		assert.Len(t, r.objects(), 7)
	})
}

func TestASourceThatChangesDuringTheCopy(t *testing.T) {
	t.Parallel()
	other := sized(0, 5.5)
	other.Epoch = 1
	for name, change := range map[string]func(path string) error{
		"renamed":   func(path string) error { return os.Rename(path, path+".deleted") },
		"removed":   func(path string) error { return os.RemoveAll(filepath.Dir(path)) },
		"shortened": func(path string) error { return os.Truncate(path, mib) },
		"rewritten": func(path string) error { return os.WriteFile(path, other.Bytes(), 0o600) },
	} {
		for _, at := range []string{"create", "part", "complete"} {
			t.Run(name+" at "+at, func(t *testing.T) {
				t.Parallel()
				r := newRig(t)
				request := r.requestFor(twoParts)
				arrived, release := r.steps.hold(func(s step) bool { return s.op == at })
				outcome := r.copyLater(r.ctx, request)
				<-arrived
				require.NoError(t, change(request.LogPath))
				release()
				if err := <-outcome; name == "renamed" || name == "removed" {
					require.NoError(t, err)
					r.requireContent(request.Metadata, twoParts)
				} else {
					requireCode(t, codes.FailedPrecondition, err, "changed while")
					assert.Empty(t, r.objects())
				}
			})
		}
	}
}

// The remover is stopped after each of its own steps too, while the copy runs on.
func TestARemovalAtEachStepOfACopyIsNeverMissed(t *testing.T) {
	t.Parallel()
	for name, remove := range map[string]func(context.Context, store.Bucket, ids.SegmentID) error{
		"delete": segment.Delete,
		"gc": func(ctx context.Context, b store.Bucket, id ids.SegmentID) error {
			return errOf(segment.Collect(ctx, b, id))
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t, "remote.refresh.pages.per.pass=0")
			for copyStep := int64(1); copyStep <= 4; copyStep++ {
				for removalStep := int64(1); removalStep <= 11; removalStep++ {
					crossCopy(r, hundred(0).Bytes(), copyStep, removalStep, remove)
				}
			}
			for copyStep := int64(1); copyStep <= 9; copyStep++ {
				crossCopy(r, twoParts, copyStep, 100, remove)
			}
		})
	}
}

func crossCopy(r *rig, log []byte, copyStep, removalStep int64, remove func(context.Context, store.Bucket, ids.SegmentID) error) {
	request, where := r.requestFor(log), fmt.Sprintf("copy step %d, removal step %d", copyStep, removalStep)
	id, _ := ids.ParseSegmentID(request.Metadata.RemoteLogSegmentId)
	var copySteps, removalSteps atomic.Int64
	remover, removed := &steps{}, make(chan struct{})
	paused, resume := remover.hold(func(step) bool { return removalSteps.Add(1) == removalStep+1 })
	r.steps.set(func(s step) error {
		if s.op != "metadata" && s.key != "" && copySteps.Add(1) == copyStep {
			go func() {
				defer close(removed)
				assert.NoError(r.t, remove(r.ctx, remover.wrap(r.bucket), id), where)
			}()
			select {
			case <-paused:
			case <-removed:
			}
		}
		return s.do()
	})
	_, err := r.tryCopy(r.ctx, request)
	resume()
	<-removed
	found, listErr := segment.List(r.ctx, r.bucket, id)
	require.NoError(r.t, listErr)
	require.Equal(r.t, found.Whole(), found.Published(), where)
	if err == nil {
		require.True(r.t, found.Whole(), where)
		r.requireContent(request.Metadata, log)
	} else {
		requireCode(r.t, codes.Unavailable, err)
	}
	r.delete(id.Proto())
	r.eventually(func(t *assert.CollectT) { assert.Empty(t, r.objects(), where) })
}

func TestADeleteHereEndsACopyHere(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	request := r.requestFor(twoParts)
	arrived, _ := r.steps.hold(func(s step) bool { return s.is("part", "#2") })
	outcome := r.copyLater(r.ctx, request)
	<-arrived
	r.delete(request.Metadata.RemoteLogSegmentId)
	requireCode(t, codes.FailedPrecondition, <-outcome, "deleted while")
	r.eventually(func(t *assert.CollectT) { assert.Empty(t, r.objects()) })
}

func TestADeleteIsFinishedOnceTheStoreLetsIt(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	m, unseen := r.handIn("t", hundred(0)), r.neighbour().handIn("u", hundred(0))
	r.steps.fail(errOutage, func(s step) bool { return s.op != "metadata" })
	assert.Equal(t, metadata.DeleteStarted, r.delete(m.RemoteLogSegmentId))
	assert.Equal(t, metadata.DeleteStarted, r.delete(unseen.RemoteLogSegmentId))
	requireCode(t, codes.NotFound, errOf(r.read(r.ctx, m, 0, nil)))

	r.stop()
	r.steps.fail(store.ErrDenied, func(s step) bool { return s.is("delete", segment.IndexesName) })
	r.start()
	r.eventually(func(t *assert.CollectT) { assert.Greater(t, r.steps.count("delete", segment.IndexesName), 4) })
	assert.Equal(t, metadata.DeleteStarted, r.list(t, "t")[0].State, "it stays in deletion while an object is left")
	r.steps.set(nil)
	r.eventually(func(t *assert.CollectT) { assert.Empty(t, r.objects()) })
}

func TestASidecarRemovesAMarkerThatItLeft(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.steps.fail(errOutage, func(s step) bool { return s.op == "delete" && strings.Contains(s.key, "collecting-") })
	requireCode(t, codes.DataLoss, errOf(r.tryCopy(r.ctx, r.requestFor([]byte("this is no record batch")))))
	require.Len(t, r.objects(), 1)
	r.steps.set(nil)
	r.eventually(func(t *assert.CollectT) { assert.Empty(t, r.objects()) })
}
