package soak

import (
	"errors"
	"fmt"
	"io"
	"math/rand/v2"
	"os"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"syscall"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// ackedTopic has remote.tail.ack, as the Kafka producer's topic has here. The appends to askingTopic ask for
// DURABILITY_REMOTE instead.
const ackedTopic, askingTopic = "acked", "asking"

// The ways in which a life ends.
const (
	killed = "lives that ended with a kill"
	wiped  = "lives that ended with the disk wiped"
	paused = "lives that ended with the owner paused, and resumed after an adoption"
)

// diskSoak is the soak in which every append waits for the bucket, so that no record may be lost with a disk.
// Its lives are short and its records small, since what matters is the moment at which each life ends.
type diskSoak struct {
	*soak
	disks int
	// checked has the offset up to which each log has been read back after an adoption.
	checked map[*hostedLog]int64
}

func TestLargeSoakWithLostDisks(t *testing.T) {
	kills := fromEnv(t, "TIERCEL_SOAK_KILLS", 8)
	s := &diskSoak{soak: newSoak(t, 1<<30), checked: map[*hostedLog]int64{}}
	s.kafka = newKafkaClients(s.soak)
	s.logs = []*hostedLog{
		{soak: s.soak, topic: ackedTopic}, {soak: s.soak, topic: askingTopic, durability: pb.Durability_DURABILITY_REMOTE},
	}
	for _, h := range s.allLogs() {
		h.recordBytes = 100
	}
	s.setUp()
	plans := s.random("plans")
	for n := uint64(1); n <= kills && !t.Failed(); n++ {
		if deadline, ok := t.Deadline(); ok && kills > 100 && time.Until(deadline) < 3*time.Minute {
			defer t.Errorf("the test's timeout has left time for only %d of %d lives", n-1, kills)
			break
		}
		// A short run has each ending too.
		ending := pick(plans, wiped, wiped, paused, killed, killed, killed, killed, killed, killed, killed, killed, killed,
			killed, killed, killed, killed)
		if n <= 6 {
			ending = []string{killed, wiped, paused}[n%3]
		}
		s.live(n, ending, plans)
		s.count(ending, 1)
		if n%50 == 0 {
			t.Logf("%d lives", n)
		}
	}
	if !t.Failed() {
		s.finish(plans)
	}
}

func (s *diskSoak) allLogs() []*hostedLog { return append(s.logs[:2:2], s.kafka.logs...) }

func (s *diskSoak) quietPlan() plan {
	return plan{compression: "none", driver: "aws", encrypted: true, disk: s.disks, settings: []string{
		"remote.log.manager.task.interval.ms=1000", "remote.refresh.pages.per.pass=1", "log.segment.bytes=32KiB",
	}}
}

func (s *diskSoak) newPlan(r *rand.Rand) plan {
	p := s.quietPlan()
	p.compression, p.driver, p.encrypted = pick(r, "none", "zstd"), pick(r, "aws", "minio"), r.IntN(2) == 0
	p.faultEvery, p.duration = pick(r, 0, 0, 40), time.Duration(10+r.IntN(150))*time.Millisecond
	return p
}

func (s *diskSoak) setUp() {
	proc := s.start("setting up", s.quietPlan())
	defer proc.end()
	s.kafka.createTopic(proc)
	for _, topic := range []string{ackedTopic, kafkaTopic} {
		_, err := pb.NewAdminServiceClient(proc.conn).AlterConfigs(proc, &pb.AlterConfigsRequest{
			Topic: topic, Set: map[string]string{"remote.tail.ack": "true", "segment.bytes": "32KiB"},
		})
		require.NoError(s.t, err)
	}
	for _, h := range s.logs {
		h.produce(proc, s.random("setting up"))
	}
}

func (s *diskSoak) live(n uint64, ending string, plans *rand.Rand) {
	p := s.newPlan(plans)
	if ending == paused {
		p.noKafka = true // Its successor could not have the address.
	} else {
		p.killAtWrite = pick(plans, 0, 0, 1+plans.IntN(25))
	}
	proc := s.start(fmt.Sprint("life ", n), p)
	var clients sync.WaitGroup
	defer clients.Wait()
	defer proc.end()
	acknowledged := make(chan struct{})
	acknowledge := sync.OnceFunc(func() { close(acknowledged) })
	var refused atomic.Int64
	for _, h := range s.logs {
		r := s.random(n, h.name())
		clients.Go(func() {
			for pause(proc, time.Duration(r.IntN(20))*time.Millisecond) && !s.t.Failed() {
				before := h.acked.Load()
				if h.produce(proc, r); h.acked.Load() > before {
					acknowledge()
					if h == s.logs[0] {
						s.kafka.produce(proc, r)
					}
				} else if h.refusedAsFormer.Swap(false) {
					refused.Add(1)
					return
				}
			}
		})
	}
	select {
	case <-acknowledged:
	case <-proc.Done():
	case <-time.After(time.Minute):
		s.t.Errorf("life %d acknowledges nothing", n)
	}
	pause(proc, p.duration)
	if ending == paused {
		s.replacePaused(n, proc, plans, &clients)
		assert.EqualValues(s.t, len(s.logs), refused.Load(), "logs that the former owner has given up")
	}
	proc.end()
	clients.Wait()
	s.count("kills", 1)
	if ending != killed {
		require.NoError(s.t, os.RemoveAll(filepath.Join(s.dir, p.dataDir())))
	}
	if ending == wiped {
		s.adopt(n, plans)
	}
}

// replacePaused lets the former owner run on after the adoption, with its clients still appending.
func (s *diskSoak) replacePaused(n uint64, former *process, plans *rand.Rand, clients *sync.WaitGroup) {
	require.NoError(s.t, former.cmd.Process.Signal(syscall.SIGSTOP))
	former.replaced.Store(true)
	ends := s.adopt(n, plans)
	require.NotNil(s.t, ends)
	s.proxy.SetHook(nil)
	require.NoError(s.t, former.cmd.Process.Signal(syscall.SIGCONT))
	defer time.AfterFunc(time.Minute, former.kill).Stop()
	clients.Wait()
	for _, h := range s.logs {
		assert.LessOrEqual(s.t, h.acked.Load(), ends[h], "%s: the former owner has acknowledged what is lost", h.name())
	}
}

// adopt has a sidecar with an empty disk take all logs, and returns their ends. Some adopters
// are killed, and some of those lose their disks too.
func (s *diskSoak) adopt(n uint64, plans *rand.Rand) (ends map[*hostedLog]int64) {
	s.disks++
	for attempt := 0; ends == nil && !s.t.Failed(); attempt++ {
		p := s.newPlan(plans)
		p.noKafka, p.encrypted, p.killAtWrite = true, true, pick(plans, 0, 0, 0, 5+plans.IntN(30))
		proc := s.start(fmt.Sprint("adoption ", attempt, " after life ", n), p)
		if s.adoptAll(proc) {
			ends = s.readBack(proc)
		}
		if proc.Err() != nil {
			s.count("adopters killed", 1)
		}
		proc.end()
		if ends == nil && plans.IntN(3) == 0 {
			require.NoError(s.t, os.RemoveAll(filepath.Join(s.dir, p.dataDir())))
			s.disks++
			s.count("adopters that lost their disks", 1)
		}
		require.Less(s.t, attempt, 30, "the adoption does not succeed")
	}
	return ends
}

func (s *diskSoak) adoptAll(proc *process) bool {
	ok, err := s.adoptTopic(proc, "")
	// An adopter that has lost its disk leaves a second former owner.
	if status.Code(err) == codes.FailedPrecondition {
		for _, topic := range []string{ackedTopic, askingTopic, kafkaTopic} {
			if ok, err = s.adoptTopic(proc, topic); !ok {
				break
			}
		}
	}
	return proc.ok(err, "AdoptLogs") && ok
}

func (s *diskSoak) adoptTopic(proc *process, topic string) (ok bool, _ error) {
	stream, err := pb.NewAdoptionServiceClient(proc.conn).AdoptLogs(proc, &pb.AdoptLogsRequest{Topic: topic})
	for ok = true; err == nil; {
		var one *pb.AdoptLogsResponse
		one, err = stream.Recv()
		if one.GetError() != "" && proc.faultEvery == 0 && !strings.Contains(one.Error, "store unavailable") {
			s.t.Errorf("an adoption fails with no fault: %v", one)
		}
		ok = ok && one.GetError() == ""
		s.count("records recovered from tails", one.GetAdopted().GetRecoveredEndOffset()-one.GetAdopted().GetRecoveredStartOffset())
	}
	if errors.Is(err, io.EOF) {
		return ok, nil
	}
	return false, err
}

// readBack compares every record that is new since the last adoption. Now and then it deletes
// the older ones, so that a new sidecar does not get slower to start.
func (s *diskSoak) readBack(proc *process) map[*hostedLog]int64 {
	ends := map[*hostedLog]int64{}
	for _, h := range s.allLogs() {
		o, ok := h.bounds(proc)
		if !ok && h.acked.Load() > 0 {
			return nil
		}
		before := s.checked[h]
		for ends[h] = o.GetLogEndOffset(); s.checked[h] < ends[h]; {
			next := h.fetch(proc, s.checked[h], 8<<20)
			if next <= s.checked[h] {
				return nil
			}
			s.count("records read back after an adoption", next-s.checked[h])
			s.checked[h] = next
		}
		if before > 0 && s.disks%4 == 0 {
			h.deleteBefore(proc, before-1)
		}
	}
	return ends
}

// finish lets the Kafka producer send what it has left, loses a last disk, and checks the bucket.
func (s *diskSoak) finish(plans *rand.Rand) {
	proc := s.start("the last life", s.quietPlan())
	s.kafka.produce(proc, plans)
	require.NoError(s.t, s.kafka.producer.Flush(proc))
	proc.end()
	for h, end := range s.adopt(0, plans) {
		assert.GreaterOrEqual(s.t, end, h.acked.Load(), h.name())
	}
	s.count("leftovers removed by gc at the end", int64(len(s.gc("--delete").Leftovers)))
	s.output(s.repair("verify", "--deep"))
	for _, what := range []string{wiped, paused, "records recovered from tails", "records of the Kafka producer"} {
		assert.Positive(s.t, s.counts[what], what)
	}
}
