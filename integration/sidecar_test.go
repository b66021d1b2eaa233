// Package integration tests the built binary against a real MinIO.
package integration

import (
	"bufio"
	"fmt"
	"os"
	"os/exec"
	"regexp"
	"strconv"
	"sync"
	"testing"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/credentials/insecure"

	"github.com/tiercel/tiercel/internal/testenv"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// sidecar is a running tiercel process, with a client that keeps gRPC's default limits on message size.
type sidecar struct {
	pb.SegmentServiceClient
	pb.LogServiceClient
	pb.AdminServiceClient
	process *os.Process
	address string
	kill    func()
}

var servingLine = regexp.MustCompile(`msg=serving address=(\S+)`)

func serveCommand(t *testing.T, s3 testenv.S3, dataDir string, settings ...string) *exec.Cmd {
	args := []string{"serve"}
	for _, setting := range append([]string{
		"listen=127.0.0.1:0", "data.dir=" + dataDir,
		"store.url=s3://" + s3.Bucket + "/cluster", "store.endpoint=" + s3.Endpoint,
		"remote.log.manager.task.interval.ms=500",
	}, settings...) {
		args = append(args, "--set", setting)
	}
	command := exec.Command(testenv.Binary(t), args...)
	command.Env = append(os.Environ(), s3.Env()...)
	return command
}

func startSidecar(t *testing.T, s3 testenv.S3, dataDir string, settings ...string) *sidecar {
	command := serveCommand(t, s3, dataDir, settings...)
	log, err := command.StderrPipe()
	require.NoError(t, err)
	require.NoError(t, command.Start())
	address, ended := make(chan string, 1), make(chan struct{})
	go func() {
		defer close(ended)
		for lines := bufio.NewScanner(log); lines.Scan(); {
			t.Logf("%.250s", lines.Text())
			if match := servingLine.FindStringSubmatch(lines.Text()); match != nil {
				address <- match[1]
			}
		}
	}()
	s := &sidecar{process: command.Process, kill: sync.OnceFunc(func() {
		_ = command.Process.Kill()
		<-ended
		_ = command.Wait()
	})}
	t.Cleanup(s.kill)
	select {
	case s.address = <-address:
	case <-ended:
		t.Fatal("the sidecar ended")
	case <-time.After(2 * time.Minute):
		t.Fatal("the sidecar did not start")
	}
	conn, err := grpc.NewClient(s.address, grpc.WithTransportCredentials(insecure.NewCredentials()))
	require.NoError(t, err)
	t.Cleanup(func() { _ = conn.Close() })
	s.SegmentServiceClient = pb.NewSegmentServiceClient(conn)
	s.LogServiceClient = pb.NewLogServiceClient(conn)
	s.AdminServiceClient = pb.NewAdminServiceClient(conn)
	return s
}

// peakRSS returns the peak resident memory in MiB, or "unknown" on a system without /proc.
func (s *sidecar) peakRSS() string {
	status, _ := os.ReadFile(fmt.Sprintf("/proc/%d/status", s.process.Pid))
	if match := regexp.MustCompile(`VmHWM:\s*(\d+) kB`).FindSubmatch(status); match != nil {
		kibibytes, _ := strconv.Atoi(string(match[1]))
		return fmt.Sprintf("%d MiB", kibibytes>>10)
	}
	return "unknown"
}
