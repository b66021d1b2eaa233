package soak

import (
	"context"
	"fmt"
	"math/rand/v2"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"sync"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials/insecure"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/testenv"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// plan is what happens in one life of the sidecar.
type plan struct {
	compression, driver string
	encrypted           bool
	// metadata is what is done to metadata.db first.
	metadata string
	// One request in faultEvery fails, or none for 0.
	faultEvery int
	// The store is down for the middle of the life.
	outage bool
	// The kill comes with the write of this number, or else after span.
	fatalWrite int
	span       time.Duration
}

func pick[T any](r *rand.Rand, choices ...T) T { return choices[r.IntN(len(choices))] }

func newPlan(r *rand.Rand) plan {
	return plan{
		compression: pick(r, "none", "zstd"), driver: pick(r, "aws", "minio"), encrypted: r.IntN(2) == 0,
		metadata:   pick(r, "removed", "overwritten", "truncated", "", "", "", "", "", "", "", "", ""),
		faultEvery: pick(r, 0, 50, 15), outage: r.IntN(8) == 0,
		fatalWrite: pick(r, 0, 0, 1+r.IntN(12), 10+r.IntN(100)), span: time.Duration(300+r.IntN(2700)) * time.Millisecond,
	}
}

// life is one process. Its context ends when that does.
type life struct {
	context.Context
	plan
	soak     *soak
	cmd      *exec.Cmd
	kill     func()
	conn     *grpc.ClientConn
	log      pb.LogServiceClient
	segments pb.SegmentServiceClient
	exited   chan struct{}
}

func (s *soak) logPath() string { return filepath.Join(s.dir, "sidecar.log") }

// start returns once the sidecar listens, or has been killed.
func (s *soak) start(name string, p plan) *life {
	args := []string{"serve"}
	for _, setting := range []string{
		"listen=unix://" + s.socket, "data.dir=data", "segment.roots=" + s.dir,
		"store.url=s3://" + s.store.Bucket + "/" + prefix, "store.endpoint=" + s.proxy.URL, "store.driver=" + p.driver,
		"store.compression=" + p.compression, "store.upload.part.bytes=5MiB", "store.stall.timeout.ms=1500",
		"log.local.retention.bytes=0", "remote.log.manager.task.interval.ms=300", "cache.memory.bytes=16MiB", "cache.disk.bytes=16MiB",
	} {
		args = append(args, "--set", setting)
	}
	if p.encrypted {
		args = append(args, "--set", "store.encryption.keyring="+s.keyring())
	}
	out, err := os.OpenFile(s.logPath(), os.O_WRONLY|os.O_CREATE|os.O_APPEND, 0o600)
	require.NoError(s.t, err)
	defer out.Close()
	fmt.Fprintf(out, "=== %s: %+v\n", name, p)

	ctx, cancel := context.WithCancel(context.Background())
	l := &life{Context: ctx, plan: p, soak: s, cmd: s.command(args...), exited: make(chan struct{})}
	l.cmd.Stdout, l.cmd.Stderr = out, out
	running := make(chan struct{})
	l.kill = func() { <-running; cancel(); _ = l.cmd.Process.Kill() }
	s.proxy.SetHook(l.misbehave(s.random("faults", name)))
	require.NoError(s.t, l.cmd.Start())
	close(running)
	go func() {
		defer close(l.exited)
		if err := l.cmd.Wait(); ctx.Err() == nil {
			s.t.Errorf("%s: the sidecar ended by itself: %v", name, err)
			cancel()
		}
	}()
	for deadline := time.Now().Add(time.Minute); pause(ctx, 5*time.Millisecond); {
		if conn, err := net.Dial("unix", s.socket); err == nil {
			_ = conn.Close()
			break
		} else if time.Now().After(deadline) {
			s.t.Errorf("%s: the sidecar does not listen: %v", name, err)
			l.kill()
		}
	}
	l.conn, err = grpc.NewClient("unix://"+s.socket, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(s.t, err)
	l.log, l.segments = pb.NewLogServiceClient(l.conn), pb.NewSegmentServiceClient(l.conn)
	return l
}

func (l *life) end() {
	l.kill()
	<-l.exited
	_ = l.conn.Close()
}

func (l *life) misbehave(r *rand.Rand) func(testenv.Request) testenv.Fault {
	var mu sync.Mutex
	born, writes := time.Now(), 0
	return func(request testenv.Request) testenv.Fault {
		mu.Lock()
		defer mu.Unlock()
		if request.HTTP.Method != "GET" {
			if writes++; writes == l.fatalWrite {
				// The write may not arrive, may take effect unseen, or may just be answered.
				time.AfterFunc(time.Duration(r.IntN(8000))*time.Microsecond, l.kill)
			}
		}
		if age := time.Since(born); l.outage && age > l.span/3 && age < l.span*3/4 {
			l.soak.count("store faults", 1)
			return testenv.Fault{Reset: true}
		}
		if l.faultEvery == 0 || r.IntN(l.faultEvery) > 0 {
			return testenv.Fault{}
		}
		l.soak.count("store faults", 1)
		after := r.Int64N(1 << r.IntN(23))
		return pick(r, testenv.SlowDown(), testenv.Fault{Status: 500, Code: "InternalError"},
			testenv.Fault{Reset: true}, testenv.Fault{Reset: true, After: after}, testenv.Fault{Stall: true, After: after},
			testenv.Fault{DropReply: true}, testenv.Fault{DropReply: true}, testenv.Fault{IgnoreRange: true},
			testenv.Fault{Delay: time.Duration(r.IntN(300)) * time.Millisecond})
	}
}

// live runs the clients against one process, until it is killed.
func (s *soak) live(n uint64, p plan) {
	s.harmMetadata(p.metadata, s.random("metadata", n))
	l := s.start(fmt.Sprint("life ", n), p)
	var clients sync.WaitGroup
	repeat := func(every time.Duration, step func(*life, *rand.Rand), purpose ...any) {
		r := s.random(n, purpose)
		clients.Go(func() {
			for pause(l, time.Duration(r.Int64N(int64(2*every)))) && !s.t.Failed() {
				step(l, r)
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
	pause(l, p.span)
	l.end()
	clients.Wait()
	s.count("kills", 1)
}

func (s *soak) harmMetadata(how string, r *rand.Rand) {
	path := filepath.Join(s.dir, "data", "metadata.db")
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

// ok reports whether a call succeeded. It fails the test for an error that a
// kill, the store's faults or the want of a keyring cannot explain.
func (l *life) ok(err error, call string, args ...any) bool {
	switch code := status.Code(err); {
	case err == nil:
		return true
	case code == codes.Unavailable, code == codes.Canceled && l.Err() != nil:
	case code == codes.FailedPrecondition && !l.encrypted && strings.Contains(err.Error(), "store.encryption.keyring is not set"):
	default:
		l.soak.t.Errorf("%s %s: %v", time.Now().UTC().Format(time.TimeOnly), fmt.Sprintf(call, args...), err)
	}
	return false
}
