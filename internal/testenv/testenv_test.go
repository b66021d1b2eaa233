package testenv

import (
	"io"
	"net"
	"strings"
	"testing"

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
