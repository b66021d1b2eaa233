package sidecar

import (
	"io"
	"os"
	"path/filepath"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	healthpb "google.golang.org/grpc/health/grpc_health_v1"

	"github.com/tiercel/tiercel/internal/config"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestSegmentBytesChangesWithoutARestartAndSurvivesOne(t *testing.T) {
	t.Parallel()
	r := newRig(t, keepLocal)
	r.produce("t", hundred(0))
	r.produce("t", hundred(1))
	for _, value := range []string{"-1", "13", "1099511627777", "99999999999999999999", "lots"} {
		err := errOf(r.AlterConfigs(r.ctx, &pb.AlterConfigsRequest{Topic: "t", Set: map[string]string{"segment.bytes": value}}))
		requireCode(t, codes.InvalidArgument, err, "segment.bytes", value, "1099511627776")
	}
	r.alter("t", map[string]string{"segment.bytes": itoa(hundredBytes)})
	r.produce("t", hundred(2))
	r.restart()
	r.produce("t", hundred(3))
	r.alter("t", map[string]string{"segment.bytes": "4GiB"})
	r.produce("t", hundred(4))
	assert.Equal(t, "4294967296", r.setting("t", "segment.bytes"))

	reply, err := r.DescribeLogDirs(r.ctx, &pb.DescribeLogDirsRequest{IncludeSegments: true})
	require.NoError(t, err)
	var sizes []int64
	for _, segment := range reply.LogDirs[0].Partitions[0].Segments {
		sizes = append(sizes, segment.SizeInBytes/hundredBytes)
	}
	assert.Equal(t, []int64{2, 1, 2}, sizes)
}

func TestListingsOfPartitionsArePaged(t *testing.T) {
	t.Parallel()
	r := newRig(t, "log.dirs="+t.TempDir()+","+t.TempDir())
	for _, partition := range []int32{10, 2, 1} {
		require.NoError(t, errOf(r.Append(r.ctx, &pb.AppendRequest{Topic: "t", Partition: partition, Records: []*pb.Record{{}}})))
	}
	var inStatus, inDirs []int32
	var statusPage, dirsPage string
	for range 3 {
		status, err := r.GetStatus(r.ctx, &pb.GetStatusRequest{PageSize: 1, PageToken: statusPage})
		require.NoError(t, err)
		dirs, err := r.DescribeLogDirs(r.ctx, &pb.DescribeLogDirsRequest{PageSize: 1, PageToken: dirsPage})
		require.NoError(t, err)
		inStatus = append(inStatus, status.Partitions[0].Partition)
		inDirs = append(inDirs, append(dirs.LogDirs[0].Partitions, dirs.LogDirs[1].Partitions...)[0].Partition)
		statusPage, dirsPage = status.NextPageToken, dirs.NextPageToken
	}
	assert.Equal(t, [][]int32{{1, 2, 10}, {1, 2, 10}}, [][]int32{inStatus, inDirs})
	assert.Empty(t, statusPage+dirsPage)
}

func TestADamagedLogIsOfflineAloneUntilItIsAdopted(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	r.fill("bad", 0, 1)
	r.produce("bad", hundred(1))
	r.produce("good", hundred(0))
	r.awaitOffsets("bad", 0, 100, 200)
	r.stop()
	require.NoError(t, os.Truncate(filepath.Join(r.dataDir, "logs/bad-0/00000000000000000100.log"), 1000))
	r.start()
	requireCode(t, codes.DataLoss, r.tryProduce("bad", hundred(2)), "00000000000000000100.log")
	requireCode(t, codes.DataLoss, r.fetchOne(t, "bad", 100, 0).err)
	r.produce("good", hundred(1))
	assert.Equal(t, [2]int64{0, 200}, r.adopt("bad"), "the tail has the records that the disk has lost")
	r.requireRecords("bad", 0, 0, 200)
}

func TestAHealthWatchDoesNotHoldUpShutdown(t *testing.T) {
	t.Parallel()
	r := newRig(t, "shutdown.timeout.ms=3600000")
	conn := r.dial()
	defer conn.Close()
	watch, err := healthpb.NewHealthClient(conn).Watch(r.ctx, &healthpb.HealthCheckRequest{})
	require.NoError(t, err)
	require.NoError(t, errOf(watch.Recv()))
	r.restart("shutdown.timeout.ms=1000")
	require.NoError(t, r.ctx.Err())
}

func TestADataDirServesOneSidecar(t *testing.T) {
	t.Parallel()
	r := newRig(t)
	err := Run(r.ctx, Options{Settings: config.Sources{Set: []string{"data.dir=" + r.dataDir, "listen=127.0.0.1:0"}}, Log: io.Discard})
	require.ErrorContains(t, err, "in use by another sidecar")
}
