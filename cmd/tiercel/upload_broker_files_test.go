package main

import (
	"bytes"
	"context"
	"encoding/binary"
	"encoding/json"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"path/filepath"
	"slices"
	"strings"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/kafkafile"
	"github.com/tiercel/tiercel/internal/partitiondir"
	"github.com/tiercel/tiercel/server"
)

// archive is a real sidecar on a file store, and a broker's directory of partition t-0.
type archive struct {
	t                   *testing.T
	address, store, dir string
}

func newArchive(t *testing.T) *archive {
	a := &archive{t: t, store: "store.url=file://" + t.TempDir()}
	a.dir = writePartition(t, map[string]string{kafkafile.PartitionMetadata: "version: 0\ntopic_id: AAAAAAAAAAAAAAAAAAAABQ"})
	ctx, stop := context.WithCancel(context.Background())
	ready, ended := make(chan net.Addr, 1), make(chan error, 1)
	options := server.Options{
		Set: []string{"listen=127.0.0.1:0", "data.dir=" + t.TempDir(), a.store, "remote.log.manager.task.interval.ms=10"},
		Log: io.Discard, OnReady: func(address net.Addr) { ready <- address },
	}
	go func() { ended <- server.Run(ctx, options) }()
	t.Cleanup(func() { stop(); assert.NoError(t, <-ended) })
	a.address = (<-ready).String()
	return a
}

// at gives a batch its offset and leader epoch, which its checksum does not cover.
func at(offset int64, epoch uint32, b []byte) []byte {
	binary.BigEndian.PutUint64(b, uint64(offset))
	binary.BigEndian.PutUint32(b[12:], epoch)
	return b
}

// numbered returns a batch for each offset from first to last, whose value is that offset.
func numbered(first, last int64) (log []byte) {
	for offset := first; offset <= last; offset++ {
		log = append(log, at(offset, 3, valueBatch(fmt.Sprint(offset)))...)
	}
	return log
}

func numbers(ranges ...int) (values []string) {
	for pair := range slices.Chunk(ranges, 2) {
		for n := pair[0]; n <= pair[1]; n++ {
			values = append(values, fmt.Sprint(n))
		}
	}
	return values
}

// write replaces a file by renaming, as Kafka's cleaner does.
func (a *archive) write(base int64, suffix string, content ...[]byte) {
	temporary := filepath.Join(a.dir, "temporary")
	require.NoError(a.t, os.WriteFile(temporary, slices.Concat(content...), 0o600))
	require.NoError(a.t, os.Rename(temporary, filepath.Join(a.dir, kafkafile.Name(base, suffix))))
}

func (a *archive) remove(base int64) {
	require.NoError(a.t, os.Remove(filepath.Join(a.dir, kafkafile.Name(base, ".log"))))
}

func (a *archive) try(line string) (stdout, stderr string, err error) {
	return callSidecar(a.t.Context(), a.address, nil, line)
}

func (a *archive) run(line string) (stdout, stderr string) {
	a.t.Helper()
	stdout, stderr, err := a.try(line)
	require.NoError(a.t, err, line)
	return stdout, stderr
}

func (a *archive) consume(isolation string) []string {
	a.t.Helper()
	out, _ := a.run("consume --topic t --isolation-level " + isolation)
	return strings.Fields(out)
}

func (a *archive) onStore(line string) error {
	root := newRootCommand()
	root.SetArgs(append(strings.Fields(line), "--set", a.store))
	root.SetOut(io.Discard)
	root.SetErr(io.Discard)
	return root.ExecuteContext(a.t.Context())
}

// requireEverywhere checks what consume prints, that verify passes, and what restore writes.
func (a *archive) requireEverywhere(want []string) {
	a.t.Helper()
	require.Equal(a.t, want, a.consume(readUncommitted))
	require.Equal(a.t, want, a.consume(readCommitted))
	require.NoError(a.t, a.onStore("verify --deep"))
	to := a.t.TempDir()
	require.NoError(a.t, a.onStore("restore --topic t --to "+to))
	segments, err := partitiondir.List(partitiondir.Anywhere, filepath.Join(to, "t-0"))
	require.NoError(a.t, err)
	restored := &fakeSidecar{}
	for _, s := range segments {
		log, err := os.ReadFile(s.Path)
		require.NoError(a.t, err)
		restored.store(log)
	}
	out, err := startFake(a.t, restored).run(a.t, "", "consume --topic t")
	require.NoError(a.t, err)
	require.Equal(a.t, want, strings.Fields(out))
}

type listedSegment struct {
	ID    struct{ ID string } `json:"remote_log_segment_id"`
	Start int64               `json:"start_offset"`
	End   int64               `json:"end_offset"`
	Size  int64               `json:"segment_size_in_bytes"`
}

func (a *archive) segments() []listedSegment {
	var list struct{ Segments []listedSegment }
	out, _ := a.run("segments list --topic t --json")
	require.NoError(a.t, json.Unmarshal([]byte(out), &list))
	return list.Segments
}

func TestUploadStoresEmptySegmentsWithTheirRanges(t *testing.T) {
	a := newArchive(t)
	a.write(0, ".log")
	a.write(1, ".log", numbered(1, 4))
	a.write(5, ".log")
	a.write(9, ".log")
	a.write(12, ".log", numbered(12, 13))
	a.write(14, ".log")
	a.write(20, ".log")
	out, _ := a.run("upload --all " + a.dir)
	assert.Contains(t, out, "Uploaded 6 segments")
	a.requireEverywhere(numbers(1, 4, 12, 13))
	var empty [][2]int64
	for _, s := range a.segments() {
		if s.Size == 0 {
			empty = append(empty, [2]int64{s.Start, s.End})
		}
	}
	assert.Equal(t, [][2]int64{{0, 0}, {5, 8}, {9, 11}, {14, 19}}, empty)
	out, _ = a.run("consume --topic t --offset 6")
	assert.Equal(t, "12\n13\n", out)
	out, _ = a.run("upload --all " + a.dir)
	assert.Contains(t, out, "Uploaded 0 segments (0 B); 6 already")
}

func TestTheDirectorySaysWhichSegmentsAreAdjacent(t *testing.T) {
	a := newArchive(t)
	a.write(0, ".log", numbered(0, 8))
	a.write(10, ".log", numbered(10, 12), numbered(15, 19))
	a.write(20, ".log", numbered(21, 22), numbered(25, 29))
	_, notes := a.run("upload --all " + a.dir)
	assert.Contains(t, notes, "no file has offsets 9 to 9")
	a.requireEverywhere(numbers(0, 8, 10, 12, 15, 19, 21, 22, 25, 29))

	// Compaction does not excuse a segment that the bucket has lost.
	a.run("segments delete --topic t " + a.segments()[1].ID.ID)
	_, _, err := a.try("consume --topic t")
	assert.ErrorContains(t, err, "offsets 10 to 19")
	assert.Error(t, a.onStore("verify"))
	assert.ErrorContains(t, a.onStore("restore --topic t --to "+t.TempDir()), "offsets 10 to 19")
}

func TestUploadingAgainWidensACopyThatEndedEarly(t *testing.T) {
	a := newArchive(t)
	a.write(0, ".log", numbered(0, 8))
	a.run("upload --all " + a.dir)
	a.write(10, ".log", numbered(10, 19))
	a.run("upload --all " + a.dir)
	a.requireEverywhere(numbers(0, 8, 10, 19))
}

func TestAFileThatTheDirectoryLackedIsReadOnceItIsUploaded(t *testing.T) {
	a := newArchive(t)
	a.write(0, ".log", numbered(0, 9))
	a.write(20, ".log", numbered(20, 29))
	a.run("upload --all " + a.dir)
	a.write(10, ".log", numbered(10, 19))
	a.run("upload --all " + a.dir)
	a.requireEverywhere(numbers(0, 29))
}

func TestADirectoryThatLacksAFileHidesNoStoredRecord(t *testing.T) {
	a := newArchive(t)
	for base := int64(0); base < 30; base += 10 {
		a.write(base, ".log", numbered(base, base+9))
	}
	a.run("upload --all " + a.dir)
	a.remove(10)
	a.run("upload --all " + a.dir)
	a.requireEverywhere(numbers(0, 29))
}

// In each case a transaction at offset 4 is aborted at 5, and its producer commits another at 11.
func TestAnAbortedRecordIsNeverShownWhateverIsUploadedInWhicheverOrder(t *testing.T) {
	type directory map[int64][][]byte
	var (
		head    = [][]byte{numbered(0, 3), at(4, 3, transactionBatch(1, "4"))}
		middle  = [][]byte{at(5, 3, markerBatch(1, aborted)), numbered(6, 9)}
		tail    = [][]byte{at(10, 3, transactionBatch(1, "10")), at(11, 3, markerBatch(1, committed))}
		whole   = directory{0: head, 5: middle, 10: tail}
		cleaned = directory{0: head[:1], 5: middle[1:], 10: tail}
	)
	for name, c := range map[string]struct {
		uploads []directory
		wantErr string
	}{
		"in order":                       {uploads: []directory{whole, cleaned}},
		"a backup second":                {uploads: []directory{cleaned, whole}},
		"retention has taken the record": {uploads: []directory{whole, {5: middle[1:], 10: tail}}},
		"the marker was never uploaded":  {uploads: []directory{{0: head}, cleaned}},
		"a short backup second":          {uploads: []directory{cleaned, {0: head}}},
		"the marker is only in an old copy": {
			uploads: []directory{{0: head, 5: middle}, {5: middle[1:], 10: tail, 13: nil}}, wantErr: "compaction removed its abort marker",
		},
	} {
		a := newArchive(t)
		for _, dir := range c.uploads {
			for base, batches := range dir {
				a.write(base, ".log", batches...)
			}
			a.run("upload --all " + a.dir)
			for base := range dir {
				a.remove(base)
			}
		}
		out, _, err := a.try("consume --topic t --isolation-level read_committed")
		assert.NotContains(t, strings.Fields(out), "4", name)
		if c.wantErr != "" {
			assert.ErrorContains(t, err, c.wantErr, name)
		} else {
			assert.NoError(t, err, name)
			assert.Equal(t, numbers(0, 3, 6, 10), strings.Fields(out), name)
		}
	}
}

func TestUploadSavesTheBatchesBeforeADamagedTail(t *testing.T) {
	a := newArchive(t)
	log := numbered(0, 10)
	log[len(log)-3] ^= 1
	a.write(0, ".log", log)
	_, _, err := a.try("upload --all " + a.dir)
	assert.ErrorContains(t, err, "fails its checksum, and was left out")
	a.requireEverywhere(numbers(0, 9))

	a.write(0, ".log", numbered(0, 11), bytes.Repeat([]byte{0xa7}, 200))
	_, notes := a.run("upload --all " + a.dir)
	assert.Contains(t, notes, "left out 200 bytes")
	a.requireEverywhere(numbers(0, 11))
}

func TestUploadSaysThatKafkaHasDeletedSomeOfTheRecords(t *testing.T) {
	a := newArchive(t)
	a.write(0, ".log", numbered(0, 9))
	require.NoError(t, os.WriteFile(filepath.Join(a.dir, "..", "log-start-offset-checkpoint"), []byte("0\n2\nt 1 9\nt 0 6\n"), 0o600))
	_, notes := a.run("upload --all " + a.dir)
	assert.Contains(t, notes, "deleted the records below offset 6")
}

func TestUploadFinishesAnInterruptedSwap(t *testing.T) {
	a := newArchive(t)
	a.write(0, ".log.deleted", numbered(0, 4))
	a.write(5, ".log", numbered(5, 9))
	a.write(0, ".log.swap", numbered(1, 2), numbered(7, 9))
	a.write(10, ".log", numbered(10, 19))
	a.write(10, ".log.cleaned", numbered(10, 10))
	a.run("upload --all " + a.dir)
	a.requireEverywhere(numbers(1, 2, 7, 19))
}

func TestUploadOfAKilledBrokersPreallocatedSegment(t *testing.T) {
	a := newArchive(t)
	a.write(0, ".log", numbered(0, 9), numbered(10, 10)[:40], make([]byte, 1<<20))
	a.write(0, ".index", make([]byte, 10<<20))
	a.write(0, ".timeindex", make([]byte, 10485756))
	_, notes := a.run("upload --all " + a.dir)
	assert.Contains(t, notes, "only partly written")
	a.requireEverywhere(numbers(0, 9))
	indexes, err := filepath.Glob(strings.TrimPrefix(a.store, "store.url=file://") + "/t/*/0/*/indexes")
	require.NoError(t, err)
	stored, err := os.Stat(indexes[0])
	require.NoError(t, err)
	assert.Less(t, stored.Size(), int64(100))
}

func TestUploadWarnsWhenATopicGetsASecondID(t *testing.T) {
	a := newArchive(t)
	a.write(0, ".log", numbered(0, 9))
	metadata := filepath.Join(a.dir, kafkafile.PartitionMetadata)
	require.NoError(t, os.Rename(metadata, metadata+".aside"))
	_, notes := a.run("upload --all " + a.dir)
	assert.Contains(t, notes, metadata+" is missing")
	_, notes = a.run("upload --all " + a.dir)
	assert.NotContains(t, notes, "another topic id")

	require.NoError(t, os.Rename(metadata+".aside", metadata))
	for range 2 {
		_, notes = a.run("upload --all " + a.dir)
		assert.Regexp(t, "another topic id .* check "+metadata, notes)
	}
}

// entry is a batch of one record, or a marker, in a model of a compacted log.
type entry struct {
	offset, producer int64
	epoch            uint32
	isMarker         bool
	outcome          outcome
	// transaction is the offset of its transaction's first record.
	transaction int64
}

func (e entry) bytes() []byte {
	if e.isMarker {
		return at(e.offset, e.epoch, markerBatch(e.producer, e.outcome))
	}
	return at(e.offset, e.epoch, transactionBatch(e.producer, fmt.Sprint(e.offset)))
}

// randomTransactions returns interleaved transactions, all of which end.
func randomTransactions(random *rand.Rand) (log []entry, checkpoint []kafkafile.EpochStart) {
	open, epoch := map[int64]entry{}, uint32(0)
	checkpoint = []kafkafile.EpochStart{{}}
	for len(log) < 40 || len(open) > 0 {
		producer, offset := random.Int64N(2), int64(len(log))
		e, begun := open[producer]
		switch {
		case !begun && len(log) >= 40:
			continue
		case !begun:
			e = entry{producer: producer, transaction: offset, outcome: []outcome{aborted, committed}[random.IntN(2)]}
			open[producer] = e
		case random.IntN(2) == 0:
			e.isMarker = true
			delete(open, producer)
		}
		if offset > 0 && random.IntN(10) == 0 {
			epoch++
			checkpoint = append(checkpoint, kafkafile.EpochStart{Epoch: int32(epoch), Offset: offset})
		}
		e.offset, e.epoch = offset, epoch
		log = append(log, e)
	}
	return log, checkpoint
}

// clean is one pass of Kafka's cleaner below an offset. It drops aborted records, some
// committed ones, and the markers of transactions that an earlier pass has emptied.
func clean(random *rand.Rand, log []entry, below int64) []entry {
	hasRecords := map[int64]bool{}
	for _, e := range log {
		hasRecords[e.transaction] = hasRecords[e.transaction] || !e.isMarker
	}
	return slices.DeleteFunc(log, func(e entry) bool {
		if e.isMarker {
			return e.offset < below && !hasRecords[e.transaction]
		}
		return e.offset < below && (e.outcome == aborted || random.IntN(3) == 0)
	})
}

func TestCopiesFromBeforeAndAfterCompactionKeepEachTransactionsOutcome(t *testing.T) {
	for seed := range uint64(12) {
		t.Run(fmt.Sprint("seed ", seed), func(t *testing.T) {
			t.Parallel()
			a, random := newArchive(t), rand.New(rand.NewPCG(seed, 0))
			log, epochs := randomTransactions(random)
			require.NoError(t, os.WriteFile(filepath.Join(a.dir, kafkafile.LeaderEpochs), kafkafile.FormatEpochs(epochs), 0o600))
			end := int64(len(log))
			var everCommitted []string
			for _, e := range log {
				if e.outcome == committed {
					everCommitted = append(everCommitted, fmt.Sprint(e.offset))
				}
			}
			var bases []int64
			for base := int64(0); base < end; base += 1 + random.Int64N(6) {
				bases = append(bases, base)
			}
			bases = append(bases, end)
			// The first upload sees only the start of the log, and may end inside a transaction.
			for round, visible := 0, 2+random.IntN(len(bases)-1); round < 3; round, visible = round+1, len(bases) {
				for i, base := range bases[:visible] {
					var file bytes.Buffer
					for _, e := range log {
						if i+1 < len(bases) && base <= e.offset && e.offset < bases[i+1] {
							file.Write(e.bytes())
						}
					}
					a.write(base, ".log", file.Bytes())
				}
				a.run("upload " + a.dir)
				if round > 0 {
					var all, visible []string
					for _, e := range log {
						if !e.isMarker {
							all = append(all, fmt.Sprint(e.offset))
						}
						if !e.isMarker && e.outcome == committed {
							visible = append(visible, fmt.Sprint(e.offset))
						}
					}
					got := a.consume(readCommitted)
					require.Subset(t, got, visible)
					require.Subset(t, everCommitted, got)
					require.Subset(t, a.consume(readUncommitted), all)
					require.NoError(t, a.onStore("verify"))
				}
				below := bases[random.IntN(len(bases))]
				log = clean(random, clean(random, log, below), below)
				if merged := 1 + random.IntN(len(bases)-1); bases[merged] < below && merged < visible {
					a.remove(bases[merged])
					bases = slices.Delete(bases, merged, merged+1)
				}
			}
		})
	}
}
