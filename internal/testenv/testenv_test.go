package testenv

import (
	"fmt"
	"io"
	"net"
	"os"
	"os/exec"
	"path/filepath"
	"strings"
	"testing"
	"time"

	"github.com/minio/minio-go/v7"
	"github.com/stretchr/testify/require"
)

func put(t *testing.T, s S3, key, text string) error {
	_, err := s.Client(t).PutObject(t.Context(), s.Bucket, key, strings.NewReader(text), int64(len(text)),
		minio.PutObjectOptions{DisableContentSha256: true})
	return err
}

func get(t *testing.T, s S3, key string, options minio.GetObjectOptions) (string, error) {
	body, _, _, err := minio.Core{Client: s.Client(t)}.GetObject(t.Context(), s.Bucket, key, options)
	if err != nil {
		return "", err
	}
	defer body.Close()
	data, err := io.ReadAll(body)
	return string(data), err
}

func TestOwnMinIOComesBackWithItsData(t *testing.T) {
	server := OwnMinIO(t)
	require.NoError(t, put(t, server.S3, "key", "kept"))
	server.Stop()
	_, err := net.Dial("tcp", strings.TrimPrefix(server.Endpoint, "http://"))
	require.Error(t, err)
	server.Start()
	text, err := get(t, server.S3, "key", minio.GetObjectOptions{})
	require.NoError(t, err)
	require.Equal(t, "kept", text)
}

func TestProxyCountsAndBreaks(t *testing.T) {
	direct := MinIO(t)
	proxy := NewProxy(t, direct.Endpoint)
	s := direct
	s.Endpoint = proxy.URL
	always := func(f Fault) { proxy.SetHook(func(Request) Fault { return f }) }
	var middle minio.GetObjectOptions
	require.NoError(t, middle.SetRange(2, 5))

	require.NoError(t, put(t, s, "a b/key", "0123456789"))
	text, err := get(t, s, "a b/key", middle)
	require.NoError(t, err)
	require.Equal(t, "2345", text)
	require.Equal(t, Count{Requests: 1, BytesUp: 10}, proxy.Count("Put"))
	require.Equal(t, Count{Requests: 2, BytesUp: 10, BytesDown: 4}, proxy.Total())

	always(Fault{IgnoreRange: true})
	text, err = get(t, s, "a b/key", middle)
	require.NoError(t, err)
	require.Equal(t, "0123456789", text)

	always(Fault{Reset: true, After: 3})
	text, err = get(t, s, "a b/key", middle)
	require.Error(t, err)
	require.Equal(t, "234", text)
	require.Error(t, put(t, s, "cut", "0123456789"))
	_, err = get(t, direct, "cut", middle)
	require.Equal(t, "NoSuchKey", minio.ToErrorResponse(err).Code)

	always(Fault{DropReply: true})
	require.Error(t, put(t, s, "lost", "stored"))
	text, err = get(t, direct, "lost", minio.GetObjectOptions{})
	require.NoError(t, err)
	require.Equal(t, "stored", text)

	always(SlowDown())
	require.Equal(t, "SlowDown", minio.ToErrorResponse(put(t, s, "key", "x")).Code)
}

func TestWithoutMinIOATestSkipsLoudlyAndFailsInCI(t *testing.T) {
	skips := filepath.Join(t.TempDir(), "skips")
	bare := func(env ...string) (string, error) {
		cmd := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^TestProxyCountsAndBreaks$")
		cmd.Env = append(env, "PATH="+t.TempDir(), "TIERCEL_TEST_SKIPS="+skips)
		output, err := cmd.CombinedOutput()
		return string(output), err
	}
	output, err := bare()
	require.NoError(t, err, output)
	recorded, err := os.ReadFile(skips)
	require.NoError(t, err)
	require.Contains(t, string(recorded), "SKIPPED TestProxyCountsAndBreaks: needs MinIO")
	output, err = bare("CI=true")
	require.Error(t, err)
	require.Contains(t, output, "CI must run every test")
}

func TestMinIOAndItsDataGoWithAKilledTestProcess(t *testing.T) {
	const variable = "TIERCEL_TEST_DOOMED"
	if os.Getenv(variable) != "" {
		server := OwnMinIO(t)
		fmt.Println(strings.TrimPrefix(server.Endpoint, "http://"), server.dir)
		// The parent kills this process, and keeps its input open until then.
		_, _ = io.Copy(io.Discard, os.Stdin)
		return
	}
	Tool(t, "minio", "minio-server")
	child := exec.CommandContext(t.Context(), os.Args[0], "-test.run=^"+t.Name()+"$")
	child.Env = append(os.Environ(), variable+"=1")
	_, err := child.StdinPipe()
	require.NoError(t, err)
	output, err := child.StdoutPipe()
	require.NoError(t, err)
	require.NoError(t, child.Start())
	var address, dir string
	_, err = fmt.Fscanln(output, &address, &dir)
	require.NoError(t, err)
	require.DirExists(t, dir)
	require.NoError(t, child.Process.Kill())
	require.Error(t, child.Wait())
	require.Eventually(t, func() bool {
		conn, err := net.Dial("tcp", address)
		if err == nil {
			conn.Close()
		}
		_, statErr := os.Stat(dir)
		return err != nil && statErr != nil
	}, 30*time.Second, 50*time.Millisecond)
}
