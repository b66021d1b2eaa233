package main

import (
	"encoding/json"
	"log/slog"
	"math"
	"os"
	"path/filepath"
	"slices"
	"strconv"
	"strings"
	"testing"
	"time"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/config"
	"github.com/tiercel/tiercel/internal/testenv/testcerts"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestListingsFollowPageTokens(t *testing.T) {
	f := startFake(t, &fakeSidecar{})
	out, err := f.run(t, "", "segments list")
	require.NoError(t, err)
	assert.Equal(t, []int{5, 4}, []int{strings.Count(out, "\n"), strings.Count(out, " 1099511627776 ")})

	var listed struct {
		Segments []struct {
			Start int64 `json:"start_offset"`
			Size  int64 `json:"segment_size_in_bytes"`
		}
		Partitions []map[string]any
	}
	for _, line := range []string{"segments list --json", "status --json"} {
		out, err = f.run(t, "", line)
		require.NoError(t, err)
		require.NoError(t, json.Unmarshal([]byte(out), &listed))
	}
	require.Len(t, listed.Segments, 4)
	assert.Equal(t, []int64{3, 1 << 40}, []int64{listed.Segments[3].Start, listed.Segments[3].Size})
	require.Len(t, listed.Partitions, 4)
	assert.Subset(t, listed.Partitions[3], map[string]any{"partition": 3.0, "lag_bytes": 0.0, "remote_end_offset": nil})

	out, err = f.run(t, "", "log-dirs --describe")
	require.NoError(t, err)
	var partitions []string
	for n := range 4 {
		partitions = append(partitions, `{"partition":"t-`+strconv.Itoa(n)+`","size":8589934592,"offsetLag":0,"isFuture":false}`)
	}
	assert.Equal(t, "Querying brokers for log directories information\nReceived log directory information from brokers 7\n"+
		`{"brokers":[{"broker":7,"logDirs":[{"partitions":[`+strings.Join(partitions, ",")+`],"error":null,"logDir":"/a"},`+
		`{"partitions":[],"error":"offline","logDir":"/b"}]}],"version":1}`+"\n", out)
}

func TestConnectionFailuresSayWhatToDo(t *testing.T) {
	ca, stranger := testcerts.NewAuthority(t), testcerts.NewAuthority(t)
	settings := config.Config{Listen: "127.0.0.1:0", TLS: config.TLS{ClientCAFile: ca.File}, Auth: config.Auth{Read: []string{"reader"}}}
	settings.TLS.CertFile, settings.TLS.KeyFile = ca.IssueServer(t)
	guard, err := auth.New(settings, slog.New(slog.DiscardHandler))
	require.NoError(t, err)
	secure, plain := startFake(t, &fakeSidecar{}, guard.ServerOptions()...).address, startFake(t, &fakeSidecar{}).address
	as := func(issuer *testcerts.Authority, name string) string {
		cert, key := issuer.Issue(t, testcerts.Named(name))
		return " --tls-ca " + ca.File + " --tls-cert " + cert + " --tls-key " + key
	}
	t.Chdir(t.TempDir())
	for _, c := range [][3]string{
		{"unix://absent", "consume --topic t", `^no sidecar answers at unix://absent \(no such file or directory\)`},
		{"unix://absent", "produce --topic t", `^no sidecar answers`},
		{"http://" + plain, "status", `want one host:port`},
		{plain, "status --tls", `does not use TLS`},
		{plain, "adopt --topic t", `is not a Tiercel sidecar, or is an older release`},
		{secure, "status", `pass --tls-ca if it uses TLS$`},
		{secure, "status --tls-ca " + stranger.File, `is not trusted \(.*unknown authority`},
		{secure, "status --tls-ca " + ca.File, `^this sidecar needs a client certificate`},
		{secure, "status" + as(stranger, "reader"), `--tls-cert$`},
		{secure, "adopt --topic t" + as(ca, "reader"), `needs the admin right: .*"reader"`},
	} {
		_, _, err := callSidecar(t.Context(), c[0], nil, c[1])
		require.Error(t, err, c[1])
		assert.Regexp(t, c[2], err.Error())
		assert.NotRegexp(t, "rpc error|desc =|transport:", err.Error())
	}

	_, _, err = callSidecar(t.Context(), secure, nil, "status"+as(ca, "reader"))
	assert.NoError(t, err)

	cert, key := ca.Issue(t, testcerts.Named("reader"))
	var keystore []byte
	for _, path := range []string{key, cert} {
		content, err := os.ReadFile(path)
		require.NoError(t, err)
		keystore = slices.Concat(keystore, content)
	}
	require.NoError(t, os.WriteFile("keystore.pem", keystore, 0o600))
	require.NoError(t, os.WriteFile("client.properties", []byte("security.protocol=SSL\nssl.keystore.location=keystore.pem\nssl.truststore.location="+filepath.ToSlash(ca.File)), 0o600))
	_, _, err = callSidecar(t.Context(), secure, nil, "log-dirs --command-config client.properties")
	assert.NoError(t, err)
}

func TestStatusSaysWhyTieringIsBehind(t *testing.T) {
	noQuota := strconv.Itoa(math.MaxInt64)
	up, hosted := &pb.StoreStatus{Available: true, ViewAgeMs: new(int64(12_000))}, []*pb.PartitionStatus{{Hosted: true}}
	behind := []*pb.PartitionStatus{{Topic: "a", LagSegments: 2, LagBytes: 3 << 30, LagMs: 90_000}, {Topic: "b", LagSegments: 1, LagBytes: 1 << 30}}
	copying := []*pb.CopyStatus{{BytesDone: 1 << 39, BytesTotal: 1 << 40}}
	const lag = "Tiering  BEHIND by 3 segments, 4.0 GiB, 1m30s; "
	for _, c := range []struct {
		status      *pb.GetStatusResponse
		quota, want string
	}{
		{&pb.GetStatusResponse{Store: up, Partitions: hosted}, "1", "Tiering  up to date\nView     the store was last listed in full 12s ago\n"},
		{&pb.GetStatusResponse{Store: up}, "1", "Tiering  no log is hosted here, and no segment is known; "},
		{&pb.GetStatusResponse{Store: up, Partitions: append(hosted, &pb.PartitionStatus{})}, "1", "; the lag of 1 partition hosted elsewhere is"},
		{&pb.GetStatusResponse{Store: up, Partitions: hosted, UnattributedError: "denied"}, "1", "waiting; denied\n"},
		{&pb.GetStatusResponse{Store: &pb.StoreStatus{Available: true, RefreshError: "denied"}, Partitions: hosted}, "1",
			"not fully known\nView     the store has not been listed in full since the sidecar started; listing it FAILS: denied\n"},
		{&pb.GetStatusResponse{Store: &pb.StoreStatus{Error: "refused"}, Partitions: behind}, noQuota, "(UNAVAILABLE; refused)\n" + lag + "the store is unavailable"},
		{&pb.GetStatusResponse{Store: up, Partitions: behind}, noQuota, lag + "waiting for the next background pass"},
		{&pb.GetStatusResponse{Store: up, Partitions: behind, Copies: copying}, noQuota, lag + "1 segment being copied\n"},
		{&pb.GetStatusResponse{Store: up, Partitions: behind, Copies: copying}, "1000", lag + "1 segment being copied under " + copyQuotaKey + "=1000"},
		{&pb.GetStatusResponse{Store: up, Copies: copying}, noQuota, " 50%   1.0 TiB "},
		{&pb.GetStatusResponse{Store: up, Partitions: append(behind, &pb.PartitionStatus{Topic: "c", LastError: "denied\x1b"})}, noQuota, lag + `1 partition failing, such as c-0: denied\x1b`},
	} {
		var out strings.Builder
		require.NoError(t, printStatus(&out, c.status, c.quota, time.UnixMilli(0)))
		assert.Contains(t, out.String(), c.want)
	}
}

func TestParseDuration(t *testing.T) {
	for text, want := range map[string]time.Duration{"0": 0, "0d": 0, "90s": 90 * time.Second, "7d": 168 * time.Hour, "1.5d": 36 * time.Hour, "1d12h": 36 * time.Hour} {
		got, err := parseDuration(text)
		assert.NoError(t, err, text)
		assert.Equal(t, want, got, text)
	}
	for _, text := range []string{"", "7", "d", "-1d", "-1h", "1d-1h", "7days", "1h1d", "106752d", "106751d24h"} {
		_, err := parseDuration(text)
		assert.Error(t, err, text)
	}
}
