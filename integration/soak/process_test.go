package soak

import (
	"bytes"
	"context"
	"fmt"
	"io"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"sync/atomic"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/testenv"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// plan describes one run of the sidecar: its settings, the faults that it meets, and when it is killed.
type plan struct {
	compression, driver string
	encrypted           bool
	// metadata says how metadata.db is damaged before the start. If it is empty, the file is left alone.
	metadata string
	// One request to the store in faultEvery fails. If it is 0, none does.
	faultEvery int
	// If outage is set, the store is down during the middle of the run.
	outage bool
	// The sidecar is killed at its write number killAtWrite to the store, or after duration if that comes first.
	killAtWrite int
	duration    time.Duration
	// disk numbers the data.dir. settings come after the usual ones.
	disk     int
	settings []string
	noKafka  bool
}

func (p plan) dataDir() string { return fmt.Sprint("data", p.disk) }

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func newPlan(r *rand.Rand) plan {
	return plan{
		compression: pick(r, "none", "zstd"),
		driver:      pick(r, "aws", "minio"),
		encrypted:   r.IntN(2) == 0,
		metadata:    pick(r, "removed", "overwritten", "truncated", "", "", "", "", "", "", "", "", ""),
		faultEvery:  pick(r, 0, 50, 15),
		outage:      r.IntN(8) == 0,
		killAtWrite: pick(r, 0, 0, 1+r.IntN(12), 10+r.IntN(100)),
		duration:    time.Duration(300+r.IntN(2700)) * time.Millisecond,
	}
}

// process is one run of the sidecar. Its context ends when the process does.
type process struct {
	context.Context
	plan
	soak     *soak
	cmd      *exec.Cmd
	kill     func()
	conn     *grpc.ClientConn
	log      pb.LogServiceClient
	segments pb.SegmentServiceClient
	exited   chan struct{}
	// replaced is true once another sidecar may have adopted the logs.
	replaced *atomic.Bool
}

func (s *soak) logPath() string { return filepath.Join(s.dir, "sidecar.log") }

// start returns once the sidecar listens, or has been killed.
func (s *soak) start(name string, p plan) *process {
	args, socket := []string{"serve"}, filepath.Join(s.sockets, p.dataDir())
	for _, setting := range append([]string{
		"listen=unix://" + socket, "data.dir=" + p.dataDir(), "segment.roots=" + s.dir,
		"store.url=s3://" + s.store.Bucket + "/" + prefix, "store.endpoint=" + s.proxy.URL, "store.driver=" + p.driver,
		"store.compression=" + p.compression, "store.upload.part.bytes=5MiB", "store.stall.timeout.ms=1500",
		"log.local.retention.bytes=0", "remote.log.manager.task.interval.ms=300",
		"cache.memory.bytes=16MiB", "cache.disk.bytes=16MiB", "log.remote.tail.ms=500",
	}, p.settings...) {
		args = append(args, "--set", setting)
	}
	if !p.noKafka {
		args = append(args, "--set", "kafka.listen="+s.kafka.address)
	}
	if p.encrypted {
		args = append(args, "--set", "store.encryption.keyring="+s.keyring())
	}
	out, err := os.OpenFile(s.logPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	require.NoError(s.t, err)
	defer out.Close()
	fmt.Fprintf(out, "=== %s: %+v\n", name, p)

	ctx, cancel := context.WithCancel(context.Background())
	proc := &process{Context: ctx, plan: p, soak: s, cmd: s.command(args...), exited: make(chan struct{})}
	proc.replaced = new(atomic.Bool)
	proc.cmd.Stdout, proc.cmd.Stderr = out, out
	running := make(chan struct{})
	proc.kill = func() { <-running; cancel(); _ = proc.cmd.Process.Kill() }
	s.proxy.SetHook(proc.faultHook(s.random("faults", name)))
	require.NoError(s.t, proc.cmd.Start())
	close(running)
	go func() {
		defer close(proc.exited)
		if err := proc.cmd.Wait(); ctx.Err() == nil {
			s.t.Errorf("%s: the sidecar ended by itself: %v", name, err)
			cancel()
		}
	}()
	for deadline := time.Now().Add(time.Minute); pause(ctx, 5*time.Millisecond); {
		if conn, err := net.Dial("unix", socket); err == nil {
			_ = conn.Close()
			break
		} else if time.Now().After(deadline) {
			s.t.Errorf("%s: the sidecar does not listen: %v", name, err)
			proc.kill()
		}
	}
	proc.conn, err = grpc.NewClient("unix://"+socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(s.t, err)
	proc.log, proc.segments = pb.NewLogServiceClient(proc.conn), pb.NewSegmentServiceClient(proc.conn)
	return proc
}

func (proc *process) end() {
	proc.kill()
	<-proc.exited
	_ = proc.conn.Close()
}

func (proc *process) faultHook(r *rand.Rand) func(testenv.Request) testenv.Fault {
	var mu sync.Mutex
	started, writes := time.Now(), 0
	return func(request testenv.Request) testenv.Fault {
		// MinIO locks a key while it waits for the body. A paused sidecar would hold that lock, and with it the adoption.
		if size := request.HTTP.ContentLength; proc.noKafka && size > 0 && size < 1<<20 {
			body, err := io.ReadAll(request.HTTP.Body)
			if request.HTTP.Body = io.NopCloser(bytes.NewReader(body)); err != nil {
				return testenv.Fault{Reset: true}
			}
		}
		mu.Lock()
		defer mu.Unlock()
		if request.HTTP.Method != "GET" {
			writes++
			if writes == proc.killAtWrite {
				// Depending on the delay, the write is lost, takes effect without a reply, or has just been answered.
				time.AfterFunc(time.Duration(r.IntN(8000))*time.Microsecond, proc.kill)
			}
		}
		if age := time.Since(started); proc.outage && age > proc.duration/3 && age < proc.duration*3/4 {
			proc.soak.count("store faults", 1)
			return testenv.Fault{Reset: true}
		}
		if proc.faultEvery == 0 || r.IntN(proc.faultEvery) > 0 {
			return testenv.Fault{}
		}
		proc.soak.count("store faults", 1)
		after := r.Int64N(1 << r.IntN(23))
		return pick(r, testenv.SlowDown(), testenv.Fault{Status: 500, Code: "InternalError"},
			testenv.Fault{Reset: true}, testenv.Fault{Reset: true, After: after},
			testenv.Fault{Stall: true, After: after}, testenv.Fault{DropReply: true}, testenv.Fault{DropReply: true},
			testenv.Fault{IgnoreRange: true}, testenv.Fault{Delay: time.Duration(r.IntN(300)) * time.Millisecond})
	}
}

// runUntilKilled starts a sidecar, and runs the clients against it until it is killed.
func (s *soak) runUntilKilled(n uint64, p plan) {
	s.damageMetadata(p.metadata, s.random("metadata", n))
	proc := s.start(fmt.Sprint("run ", n), p)
	var clients sync.WaitGroup
	repeat := func(every time.Duration, step func(*process, *rand.Rand), purpose ...any) {
		r := s.random(n, purpose)
		clients.Go(func() {
			for pause(proc, time.Duration(r.Int64N(int64(2*every)))) && !s.t.Failed() {
				step(proc, r)
			}
		})
	}
	for _, log := range s.logs {
		repeat(30*time.Millisecond, log.produce, "produce", log.name())
		repeat(100*time.Millisecond, log.read, "read", log.name())
		if log.topic == cutTopic {
			repeat(time.Second, log.deleteRecords, "delete", log.name())
		}
	}
	for _, b := range s.brokers {
		repeat(100*time.Millisecond, b.step, "broker", b.partition)
	}
	repeat(30*time.Millisecond, s.kafka.produce, "Kafka producer")
	clients.Go(func() { s.kafka.consume(proc, func() bool { return false }) })
	pause(proc, p.duration)
	proc.end()
	clients.Wait()
	s.count("kills", 1)
}

func (s *soak) damageMetadata(how string, r *rand.Rand) {
	path := filepath.Join(s.dir, plan{}.dataDir(), "metadata.db")
	content, err := os.ReadFile(path)
	if how == "" || err != nil || len(content) == 0 {
		return
	}
	s.count("metadata.db "+how, 1)
	switch how {
	case "removed":
		require.NoError(s.t, os.Remove(path))
		return
	case "truncated":
		content = content[:r.IntN(min(len(content), 64<<10))]
	default:
		for range 1 + r.IntN(8) {
			at := r.IntN(len(content))
			for i := range content[at:min(at+1<<r.IntN(14), len(content))] {
				content[at+i] = byte(r.Uint32())
			}
		}
	}
	require.NoError(s.t, os.WriteFile(path, content, 0o600))
}

// ok reports whether a call succeeded. It fails the test unless the error can be explained by a kill, by the
// store's faults, or by this run having no keyring.
func (proc *process) ok(err error, call string, args ...any) bool {
	switch code := status.Code(err); {
	case err == nil:
		return true
	case code == codes.Unavailable, code == codes.Canceled && proc.Err() != nil:
	case code == codes.FailedPrecondition && !proc.encrypted &&
		strings.Contains(err.Error(), "store.encryption.keyring is not set"):
	default:
		proc.soak.t.Errorf("%s %s: %v", time.Now().UTC().Format(time.TimeOnly), fmt.Sprintf(call, args...), err)
	}
	return false
}
