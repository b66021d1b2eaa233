package sidecar

import (
	"fmt"
	"math/rand/v2"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"

	"github.com/tiercel/tiercel/internal/segment"
	"github.com/tiercel/tiercel/internal/testenv/testlog"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// The model is the rule itself: a total under the limit, but for a first batch.
func TestFetchLimitsHoldForEveryTierAndMix(t *testing.T) {
	t.Parallel()
	const serverMost, count = 20_000, 30
	r := newRig(t, "fetch.max.bytes="+itoa(serverMost), "log.retention.ms=-1", keepLocal)
	random := rand.New(rand.NewPCG(3, 4))
	topics, sizes := []string{"local", "both", "remote"}, map[string][]int64{}
	r.alter("both", map[string]string{"local.retention.bytes": "0"})
	for _, topic := range topics {
		var pending []testlog.Log
		for offset := range int64(count) {
			log := testlog.Log{Start: offset, Batches: 1, ValueSize: []int{20, 900, 3000, 25_000}[random.IntN(4)]}
			sizes[topic] = append(sizes[topic], int64(len(log.Bytes())))
			if pending = append(pending, log); topic != "remote" {
				r.produce(topic, log)
			}
			if offset%10 == 9 && topic == "remote" {
				r.handIn(topic, pending...)
				pending = nil
			} else if offset == 9 || offset == 19 {
				r.roll(topic)
			}
		}
	}
	r.awaitOffsets("both", 0, 20, count)
	r.awaitOffsets("remote", 0, count, count)

	limits := []int64{0, 1, 1000, 5000, 15_000, 1 << 40}
	orUnlimited := func(limit int64) int64 {
		if limit == 0 {
			return 1 << 62
		}
		return limit
	}
	for range 300 {
		request := &pb.FetchRequest{MaxBytes: limits[random.IntN(len(limits))]}
		if random.IntN(2) == 0 {
			request.ReplicaId = new(int32(1))
		}
		for _, i := range random.Perm(3)[:1+random.IntN(3)] {
			request.Partitions = append(request.Partitions, &pb.FetchPartition{Topic: topics[i], Offset: random.Int64N(count + 1), MaxBytes: limits[random.IntN(len(limits))]})
		}
		got, most := r.fetch(t, request), min(orUnlimited(request.MaxBytes), serverMost)
		var total, firstBatch int64
		for _, p := range request.Partitions {
			f := got[p.Topic]
			require.NoError(t, f.err)
			records, _ := testlog.Decode(f.batches)
			for i, record := range records {
				require.Equal(t, p.Offset+int64(i), record.Offset, request)
			}
			require.Equal(t, []int64{p.Offset + int64(len(records)), 0, count}, []int64{f.last.NextOffset, f.last.LogStartOffset, f.last.LogEndOffset}, request)
			allowed := orUnlimited(p.MaxBytes)
			if firstBatch == 0 && p.Offset < count {
				firstBatch = sizes[p.Topic][p.Offset]
				allowed = max(allowed, firstBatch)
				require.NotEmpty(t, records, request)
			}
			require.LessOrEqual(t, int64(len(f.batches)), allowed, request)
			total += int64(len(f.batches))
		}
		require.LessOrEqual(t, total, max(most, firstBatch), request)
		for _, p := range request.Partitions {
			if f := got[p.Topic]; f.last.NextOffset < count {
				next := sizes[p.Topic][f.last.NextOffset]
				require.True(t, total+next > most || int64(len(f.batches))+next > orUnlimited(p.MaxBytes), "%s had room for more: %v", p.Topic, request)
			}
		}
	}
}

func TestABatchLargerThanAFrameArrivesWhole(t *testing.T) {
	t.Parallel()
	r := newRig(t, "message.max.bytes=8MiB", "fetch.max.bytes=1024")
	log := testlog.Log{Batches: 2, ValueSize: 5 * mib / 2}
	r.produce("local", log)
	r.handIn("remote", log)
	for _, topic := range []string{"local", "remote"} {
		assert.Len(t, r.fetchOne(t, topic, 1, 0).batches, len(log.Bytes())/2)
		r.requireRecords(topic, 0, 0, 2)
	}
	r.alter("", map[string]string{"fetch.max.bytes": "100MiB"})
	assert.Len(t, r.fetchOne(t, "remote", 0, 0).batches, len(log.Bytes()))
}

func TestOnePartitionsErrorFailsNoOther(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	for _, topic := range []string{"good", "past", "negative"} {
		r.produce(topic, hundred(0))
	}
	got := r.fetch(t, &pb.FetchRequest{MaxWaitMs: new(int64(1 << 62)), MinBytes: new(int64(1 << 30)), Partitions: []*pb.FetchPartition{
		{Topic: "absent"}, {Topic: "past", Offset: 101}, {Topic: "negative", Offset: -1}, {Topic: "good"},
	}})
	requireCode(t, codes.NotFound, got["absent"].err)
	requireCode(t, codes.OutOfRange, got["past"].err, "0 to 100")
	requireCode(t, codes.OutOfRange, got["negative"].err, "0 to 100")
	assert.Equal(t, hundred(0).Bytes(), got["good"].batches)

	for mention, request := range map[string]*pb.FetchRequest{
		"1 to 10000":    {},
		"10001 entries": {Partitions: make([]*pb.FetchPartition, 10_001)},
		"max_bytes -1":  {Partitions: []*pb.FetchPartition{{Topic: "good"}}, MaxBytes: -1},
		"twice":         {Partitions: []*pb.FetchPartition{{Topic: "good"}, {Topic: "good"}}},
		"partitions[0]": {Partitions: []*pb.FetchPartition{{Topic: "a b"}}},
	} {
		requireCode(t, codes.InvalidArgument, errOf(drain(r.Fetch(r.ctx, request))), mention)
	}
}

func TestAFetchWaitsForData(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.produce("hosted", hundred(0))
	r.handIn("remote", hundred(0))
	wait := func(topic string, minBytes, maxWait int64) <-chan int {
		outcome := make(chan int, 1)
		go func() {
			frames, _ := drain(r.Fetch(r.ctx, &pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: topic, Offset: 100}}, MinBytes: &minBytes, MaxWaitMs: &maxWait}))
			size := 0
			for _, frame := range frames {
				size += len(frame.Batches)
			}
			outcome <- size
		}()
		return outcome
	}
	assert.Zero(t, <-wait("hosted", 1, 50))
	r.steps.set(nil)
	some, much, remote := wait("hosted", 1, 200_000), wait("hosted", hundredBytes+1, 200_000), wait("remote", 1, 200_000)
	// The fetch of "remote" has found nothing, has waited, and is checking the bucket again.
	r.eventually(func(t *assert.CollectT) { assert.GreaterOrEqual(t, r.steps.count("list", "remote/"), 2) })
	r.produce("hosted", hundred(1))
	assert.EqualValues(t, hundredBytes, <-some)
	r.produce("hosted", hundred(2))
	assert.EqualValues(t, 2*hundredBytes, <-much)
	r.handIn("remote", hundred(1))
	assert.EqualValues(t, hundredBytes, <-remote)
}

func TestASlowRemotePartitionHoldsBackNoOther(t *testing.T) {
	t.Parallel()
	for _, op := range []string{"get", "list"} {
		t.Run(op, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			r.handIn("slow", hundred(0))
			r.handIn("quick", hundred(0))
			r.produce("local", hundred(0))
			_, release := r.steps.hold(func(s step) bool { return s.op == op && strings.HasPrefix(s.key, "slow/") })
			stream, err := r.Fetch(r.ctx, &pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: "slow"}, {Topic: "quick"}, {Topic: "local"}}})
			require.NoError(t, err)
			var order []string
			for i := range 3 {
				if i == 2 {
					release()
				}
				frame, err := stream.Recv()
				require.NoError(t, err)
				require.Equal(t, hundred(0).Bytes(), frame.Batches)
				order = append(order, frame.Topic)
			}
			assert.ElementsMatch(t, []string{"quick", "local"}, order[:2])
		})
	}
}

func TestOverlappingLeadersGiveEachOffsetOnceFromTheSurvivingHistory(t *testing.T) {
	t.Parallel()
	run := func(epoch int32, from, to int64) testlog.Log {
		return testlog.Log{Start: from, Batches: int(to - from), Epoch: epoch, ValueSize: 30}
	}
	for name, c := range map[string]struct {
		segments   [][]testlog.Log
		checkpoint string
		want       []testlog.Log
	}{
		"the old leader's tail was truncated": {
			segments: [][]testlog.Log{{run(0, 0, 10)}, {run(0, 10, 40)}, {run(0, 5, 15), run(1, 15, 30)}},
			want:     []testlog.Log{run(0, 0, 15), run(1, 15, 30)},
		},
		"a whole epoch was lost": {
			segments: [][]testlog.Log{{run(0, 0, 10), run(1, 10, 50)}, {run(0, 0, 20), run(2, 20, 30)}},
			want:     []testlog.Log{run(0, 0, 20), run(2, 20, 30)},
		},
		"the new leader rolled as its epoch began": {
			segments: [][]testlog.Log{{run(0, 0, 20)}, {run(1, 10, 50)}, {run(2, 20, 30)}},
			want:     []testlog.Log{run(0, 0, 20), run(2, 20, 30)},
		},
		"only the checkpoint tells": {
			segments:   [][]testlog.Log{{run(0, 0, 25)}, {run(1, 10, 20)}, {run(3, 20, 30)}},
			checkpoint: "0\n3\n0 0\n2 20\n3 20\n",
			want:       []testlog.Log{run(0, 0, 20), run(3, 20, 30)},
		},
	} {
		t.Run(name, func(t *testing.T) {
			t.Parallel()
			r := newRig(t)
			last := len(c.segments) - 1
			for _, logs := range c.segments[:last] {
				r.handIn("t", logs...)
			}
			var content []byte
			for _, log := range c.segments[last] {
				content = append(content, log.Bytes()...)
			}
			path := r.writeLog("t", c.segments[last][0].Start, content)
			require.NoError(t, os.WriteFile(filepath.Join(filepath.Dir(path), "leader-epoch-checkpoint"), []byte(c.checkpoint), 0o600))
			r.copy(path)
			for _, sidecar := range []*rig{r, r.neighbour()} {
				assert.Equal(t, [3]int64{0, 30, 30}, sidecar.offsets(t, "t"))
				assert.Equal(t, append(c.want[0].Bytes(), c.want[1].Bytes()...), sidecar.fetchOne(t, "t", 0, 0).batches)
				reply, err := sidecar.ListOffsets(r.ctx, &pb.ListOffsetsRequest{Topic: "t", TimestampMs: new(int64(testlog.FirstTimestamp + 300))})
				require.NoError(t, err)
				assert.Nil(t, reply.Offset, "only a lost record is that late")
			}
		})
	}
}

func TestAHoleIsAnErrorUnlessThePartitionIsCompacted(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.handIn("holed", hundred(0))
	r.handIn("holed", hundred(2))
	f := r.fetchOne(t, "holed", 0, 0)
	assert.Equal(t, hundred(0).Bytes(), f.batches)
	requireCode(t, codes.OutOfRange, f.err, "offsets 100 to 199")

	r.handIn("compacted", testlog.Log{Batches: 1}, testlog.Log{Start: 50, Batches: 1})
	r.copy(r.writeLog("compacted", 100, testlog.Log{Start: 130, Batches: 1}.Bytes()))
	f = r.fetchOne(t, "compacted", 1, 0)
	records, _ := testlog.Decode(f.batches)
	assert.Equal(t, "50 130 131 <nil>", fmt.Sprint(records[0].Offset, records[1].Offset, f.last.NextOffset, f.err))
}

func TestAColdFetchTakesThreeRequests(t *testing.T) {
	eachCoding(t, func(t *testing.T, r *rig) {
		r.produce("t", sized(0, 5))
		r.roll("t")
		r.produce("t", sized(80, 2))
		r.roll("t")
		r.awaitOffsets("t", 0, 112, 112)
		for _, offset := range []int64{0, 31, 47, 79} {
			r.restart()
			r.steps.set(nil)
			require.NotEmpty(t, r.fetchOne(t, "t", offset, mib).batches)
			got := []int{r.steps.count("get", segment.ManifestName), r.steps.count("get", segment.IndexesName), r.steps.count("get", segment.DataName)}
			assert.Equal(t, []int{1, 1, 1}, got, "offset %d", offset)
		}
	})
}

func TestADamagedBaseOffsetIsNeverServed(t *testing.T) {
	t.Parallel()
	batchBytes := hundredBytes / 25
	r := newRig(t, "remote.storage.enable=false")
	r.fill("t", 0, 2)
	path := filepath.Join(r.dataDir, "logs/t-0/00000000000000000000.log")
	sound, err := os.ReadFile(path)
	require.NoError(t, err)
	for i := range int64(25) {
		for _, bit := range []byte{1, 16} {
			damaged := slices.Clone(sound)
			damaged[i*batchBytes+7] ^= bit
			require.NoError(t, os.WriteFile(path, damaged, 0o600))
			f := r.fetchOne(t, "t", 0, 0)
			requireCode(t, codes.DataLoss, f.err, "00000000000000000000.log", "position "+itoa(i*batchBytes))
			require.Equal(t, string(sound[:i*batchBytes]), string(f.batches))
		}
	}
	require.NoError(t, os.WriteFile(path, sound, 0o600))
}

func TestAHostedLogIsReadCommittedBesideManyStalledLookups(t *testing.T) {
	r := newRig(t)
	r.produce("local", hundred(0))
	_, release := r.steps.hold(func(s step) bool { return !s.writes() })
	defer release()
	request := &pb.FetchRequest{MaxWaitMs: new(int64(500)), IsolationLevel: pb.IsolationLevel_ISOLATION_LEVEL_READ_COMMITTED}
	for i := range 60 {
		request.Partitions = append(request.Partitions, &pb.FetchPartition{Topic: "unknown" + itoa(i)})
	}
	request.Partitions[40].Topic = "local"
	assert.NotEmpty(t, r.fetch(t, request)["local"].batches)
}

// The store never answers here, so a fetch that waited for it would never end.
func TestAStalledStoreDoesNotHoldUpAReplyWithLocalPartitions(t *testing.T) {
	r := newRig(t)
	r.produce("local", hundred(0))
	r.handIn("known", hundred(0))
	_, err := r.ListOffsets(r.ctx, &pb.ListOffsetsRequest{Topic: "known"})
	require.NoError(t, err)
	_, release := r.steps.hold(func(s step) bool { return !s.writes() })
	defer release()
	fetch := func(localOffset int64) map[string]*fetched {
		return r.fetch(t, &pb.FetchRequest{MaxWaitMs: new(int64(500)), Partitions: []*pb.FetchPartition{
			{Topic: "unknown"}, {Topic: "known"}, {Topic: "local", Offset: localOffset},
		}})
	}
	for localOffset, wantsData := range map[int64]bool{0: true, hundred(0).End(): false} {
		got := fetch(localOffset)
		assert.Equal(t, wantsData, len(got["local"].batches) > 0)
		requireCode(t, codes.Unavailable, got["unknown"].err, "unknown-0")
		require.NoError(t, got["known"].err)
		assert.Empty(t, got["known"].batches)
	}
	release()
	assert.NotEmpty(t, fetch(0)["known"].batches)
}
