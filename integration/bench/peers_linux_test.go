package bench

import (
	"bytes"
	"cmp"
	"errors"
	"fmt"
	"io"
	"math"
	"net"
	"os"
	"os/exec"
	"strings"
	"time"

	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"

	"github.com/tiercel/tiercel/internal/testenv"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func (r *rig) s5cmd(args ...string) *exec.Cmd {
	return r.command(testenv.Tool(r.b, "s5cmd", "s5cmd"), append([]string{"--endpoint-url", r.s3.Endpoint, "--log", "error"}, args...)...)
}

// mc knows the store as "store".
func (r *rig) mc(args ...string) *exec.Cmd {
	cmd := r.command(testenv.Tool(r.b, "mc", "minio-client"), append([]string{"--quiet"}, args...)...)
	cmd.Env = append(cmd.Env, "MC_UPDATE=off", "MC_HOST_store="+strings.Replace(r.s3.Endpoint, "//", "//"+r.s3.AccessKey+":"+r.s3.SecretKey+"@", 1))
	return cmd
}

// rclone knows the store as ":s3:".
func (r *rig) rclone(args ...string) *exec.Cmd {
	cmd := r.command(testenv.Tool(r.b, "rclone", "rclone"), args...)
	cmd.Env = append(cmd.Env, "RCLONE_S3_PROVIDER=Minio", "RCLONE_S3_ENDPOINT="+r.s3.Endpoint, "RCLONE_S3_NO_CHECK_BUCKET=true",
		"RCLONE_S3_ACCESS_KEY_ID="+r.s3.AccessKey, "RCLONE_S3_SECRET_ACCESS_KEY="+r.s3.SecretKey)
	return cmd
}

// measure returns what moving size bytes costs a peer, from its start to its exit.
func (r *rig) measure(size int64, cmd *exec.Cmd) figures {
	var complaints bytes.Buffer
	cmd.Stderr = &complaints
	settle()
	watch, exited := startStopwatch(), make(chan error)
	require.NoError(r.b, cmd.Start())
	go func() { exited <- cmd.Wait() }()
	for peak := 0.0; ; {
		select {
		case <-time.After(50 * time.Millisecond):
			peak = max(peak, testenv.PeakMiB(cmd.Process.Pid))
		case err := <-exited:
			require.NoError(r.b, err, "%s: %s", cmd.Path, &complaints)
			return watch.stop(size, cmd.ProcessState.UserTime()+cmd.ProcessState.SystemTime(), peak)
		}
	}
}

// drain counts a peer's output, which it takes from the pipe in large reads.
type drain struct{ total int64 }

func (d *drain) Write(p []byte) (int, error) {
	d.total += int64(len(p))
	return len(p), nil
}

func (d *drain) ReadFrom(pipe io.Reader) (int64, error) {
	return io.CopyBuffer(struct{ io.Writer }{d}, struct{ io.Reader }{pipe}, make([]byte, mib))
}

// plainServer streams a file from its start in messages of 1 MiB, with gRPC's
// default options. It knows nothing of batches, and checks nothing.
type plainServer struct {
	pb.UnimplementedLogServiceServer
	file *os.File
}

func servePlain(args []string) error {
	file, err := os.Open(args[0])
	if err != nil {
		return err
	}
	listener, err := net.Listen("tcp", "127.0.0.1:0")
	if err != nil {
		return err
	}
	server := grpc.NewServer()
	pb.RegisterLogServiceServer(server, plainServer{file: file})
	fmt.Fprintf(os.Stderr, "msg=serving address=%s\n", listener.Addr())
	return server.Serve(listener)
}

func (s plainServer) Fetch(request *pb.FetchRequest, stream pb.LogService_FetchServer) error {
	content := io.NewSectionReader(s.file, 0, cmp.Or(request.MaxBytes, math.MaxInt64))
	buffer := make([]byte, min(content.Size(), mib))
	for {
		n, err := content.Read(buffer)
		if n == 0 && errors.Is(err, io.EOF) {
			return nil
		} else if n == 0 {
			return err
		}
		if err := stream.Send(&pb.FetchResponse{Batches: buffer[:n]}); err != nil {
			return err
		}
	}
}
