// Package soak kills a busy sidecar again and again while its store fails at random. At the end it checks that every
// record and every object is there, and that nothing else is.
package soak

import (
	"context"
	"fmt"
	"maps"
	"math/rand/v2"
	"os"
	"os/exec"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/testenv"
)

const prefix = "soak"

type soak struct {
	t       *testing.T
	seed    uint64
	dir     string
	sockets string
	binary  string
	store   testenv.S3
	proxy   *testenv.Proxy
	logs    []*hostedLog
	brokers []*broker
	kafka   *kafkaClients

	mu     sync.Mutex
	counts map[string]int64
}

// TIERCEL_SOAK_KILLS sets the number of kills. TIERCEL_SOAK_SEED fixes the data and the plan of each run of the
// sidecar, but not the timing.
func TestLargeSoak(t *testing.T) {
	kills := fromEnv(t, "TIERCEL_SOAK_KILLS", 11)
	s := newSoak(t, 1<<30+int64(kills)*32<<20)
	s.logs, s.brokers, s.kafka = newHostedLogs(s), newBrokers(s), newKafkaClients(s)
	s.configureTopics()
	stopGC := s.startGC()
	defer stopGC()
	plans := s.random("plans")
	for n := uint64(1); n <= kills && !t.Failed(); n++ {
		s.runUntilKilled(n, newPlan(plans))
	}
	stopGC()
	if !t.Failed() {
		s.audit()
	}
}

func newSoak(t *testing.T, diskBytes int64) *soak {
	s := &soak{t: t, seed: fromEnv(t, "TIERCEL_SOAK_SEED", 1), counts: map[string]int64{}}
	s.dir = testenv.LargeDir(t, diskBytes)
	s.binary, s.store = testenv.Binary(t), testenv.OwnMinIO(t).S3
	s.proxy = testenv.NewProxy(t, s.store.Endpoint)
	// A socket's path has about 100 bytes at most.
	var err error
	s.sockets, err = os.MkdirTemp("/tmp", "soak")
	require.NoError(t, err)
	s.output(s.command("keyring", "init", s.keyring()))
	started := time.Now()
	t.Cleanup(func() {
		s.report(time.Since(started))
		_ = os.RemoveAll(s.sockets)
	})
	return s
}

func fromEnv(t *testing.T, name string, otherwise uint64) uint64 {
	if os.Getenv(name) == "" {
		return otherwise
	}
	n, err := strconv.ParseUint(os.Getenv(name), 10, 64)
	require.NoError(t, err, name)
	return n
}

// random returns a source that depends only on the seed and on its purpose.
func (s *soak) random(purpose ...any) *rand.Rand { return rand.New(s.source(purpose...)) }

func (s *soak) keyring() string { return filepath.Join(s.dir, "keyring") }

func (s *soak) count(what string, n int64) {
	s.mu.Lock()
	defer s.mu.Unlock()
	s.counts[what] += n
}

func (s *soak) report(took time.Duration) {
	s.count("store requests", s.proxy.Total().Requests)
	s.count("parts sent", s.proxy.Count("UploadPart").Requests)
	s.mu.Lock()
	defer s.mu.Unlock()
	s.t.Logf("seed %d, %s", s.seed, took.Round(time.Second))
	for _, what := range slices.Sorted(maps.Keys(s.counts)) {
		s.t.Logf("%12d %s", s.counts[what], what)
	}
	if text, _ := os.ReadFile(s.logPath()); s.t.Failed() {
		kept := filepath.Join(os.TempDir(), fmt.Sprintf("tiercel-soak-%d.log", os.Getpid()))
		_ = os.WriteFile(kept, text, 0o600)
		s.t.Logf("the sidecar's log is in %s, and ends:\n%s", kept, text[max(len(text)-4000, 0):])
	}
}

func (s *soak) command(args ...string) *exec.Cmd {
	cmd := exec.Command(s.binary, args...)
	cmd.Dir, cmd.Env, cmd.SysProcAttr = s.dir, s.store.Env(), killWithParent()
	return cmd
}

// repair returns a verify, gc or restore command. It bypasses the proxy, and so meets no faults.
func (s *soak) repair(args ...string) *exec.Cmd {
	return s.command(append(args, "--set", "store.url=s3://"+s.store.Bucket+"/"+prefix,
		"--set", "store.endpoint="+s.store.Endpoint, "--set", "store.encryption.keyring="+s.keyring())...)
}

// output runs a command that must succeed, and returns its output. It may be called from any goroutine.
func (s *soak) output(cmd *exec.Cmd) []byte {
	var stderr strings.Builder
	cmd.Stderr = &stderr
	out, err := cmd.Output()
	if err != nil {
		s.t.Errorf("%s: %v\n%s%s", cmd.Args[1], err, out, stderr.String())
	}
	return out
}

// startGC runs gc every few seconds. It gives no grace period, so gc races with the copies that are running.
func (s *soak) startGC() (stop func()) {
	ctx, cancel := context.WithCancel(context.Background())
	var running sync.WaitGroup
	running.Go(func() {
		for pause(ctx, 5*time.Second) {
			s.count("leftovers removed by gc during the run", int64(len(s.gc("--delete").Leftovers)))
		}
	})
	return func() { cancel(); running.Wait() }
}

// pause paces the load. It waits for d, and reports false if ctx has ended.
func pause(ctx context.Context, d time.Duration) bool {
	select {
	case <-ctx.Done():
	case <-time.After(d):
	}
	return ctx.Err() == nil
}
