package sidecar

import (
	"crypto/x509"
	"crypto/x509/pkix"
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/credentials"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/auth"
	"github.com/tiercel/tiercel/internal/testenv/testcerts"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestAClientThatIsLimitedToAPrefixReachesAndSeesNothingElse(t *testing.T) {
	r := newRig(t)
	segments := map[string]*pb.RemoteLogSegmentMetadata{}
	for _, team := range []string{"hidden", "mine", "other"} {
		segments[team] = r.handIn(team+".kafka", hundred(0))
		r.produce(team+".hosted", hundred(0))
	}
	ca := testcerts.NewAuthority(t)
	cert, key := ca.IssueServer(t)
	r.restart("tls.cert.file="+cert, "tls.key.file="+key, "tls.client.ca.file="+ca.File,
		"auth.admin.identities=alice", "auth.topic.prefixes=alice = mine.")
	r.damaged = true // The final check has no certificate.
	files := auth.ClientFiles{CAFile: ca.File}
	files.CertFile, files.KeyFile = ca.Issue(t, x509.Certificate{Subject: pkix.Name{CommonName: "alice"}, DNSNames: []string{"second.name"}})
	settings, err := auth.ClientTLS(files)
	require.NoError(t, err)
	conn, err := grpc.NewClient(r.address, grpc.WithTransportCredentials(credentials.NewTLS(settings)))
	require.NoError(t, err)
	defer conn.Close()
	r.SegmentServiceClient, r.LogServiceClient = pb.NewSegmentServiceClient(conn), pb.NewLogServiceClient(conn)
	r.AdminServiceClient = pb.NewAdminServiceClient(conn)

	for token, pages := "", 0; token != "" || pages == 0; pages++ {
		page, err := r.GetStatus(r.ctx, &pb.GetStatusRequest{PageSize: 1, PageToken: token})
		require.NoError(t, err)
		require.Less(t, pages, 2)
		token = page.NextPageToken
		assert.Contains(t, page.Partitions[0].Topic, "mine.")
	}
	listed, err := r.ListSegments(r.ctx, &pb.ListSegmentsRequest{PageSize: 1})
	require.NoError(t, err)
	assert.Equal(t, "mine.kafka", listed.Segments[0].RemoteLogSegmentId.Topic)
	assert.Empty(t, listed.NextPageToken)
	dirs, err := r.DescribeLogDirs(r.ctx, &pb.DescribeLogDirsRequest{})
	require.NoError(t, err)
	require.Len(t, dirs.LogDirs[0].Partitions, 1)

	for team, denied := range map[string]bool{"mine": false, "other": true} {
		kafka, hosted, m, ctx := team+".kafka", team+".hosted", segments[team], r.ctx
		mine := &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: newID("mine.copy")}
		theirs := &pb.RemoteLogSegmentMetadata{RemoteLogSegmentId: newID(kafka)}
		path, myPath := r.writeLog(kafka, 0, hundred(0).Bytes()), r.writeLog("mine.copy", 0, hundred(0).Bytes())
		index := []*pb.SegmentIndex{{Type: pb.IndexType_INDEX_TYPE_OFFSET, Source: &pb.SegmentIndex_Path{Path: path}}}
		for i, err := range []error{
			errOf(r.read(ctx, m, 0, nil)),
			errOf(r.readIndex(m, pb.IndexType_INDEX_TYPE_OFFSET)),
			errOf(r.GetSegment(ctx, &pb.GetSegmentRequest{SegmentId: m.RemoteLogSegmentId})),
			errOf(r.ListSegments(ctx, &pb.ListSegmentsRequest{Topic: kafka})),
			errOf(r.FindSegment(ctx, &pb.FindSegmentRequest{Topic: kafka})),
			errOf(r.DescribePartition(ctx, &pb.DescribePartitionRequest{Topic: kafka})),
			errOf(drain(r.Fetch(ctx, &pb.FetchRequest{Partitions: []*pb.FetchPartition{{Topic: "mine.copy"}, {Topic: hosted}}}))),
			errOf(r.ListOffsets(ctx, &pb.ListOffsetsRequest{Topic: hosted})),
			errOf(r.DescribeConfigs(ctx, &pb.DescribeConfigsRequest{Topic: hosted})),
			errOf(r.DescribeLogDirs(ctx, &pb.DescribeLogDirsRequest{Topics: []string{hosted}})),
			errOf(r.GetStatus(ctx, &pb.GetStatusRequest{Topic: hosted})),
			errOf(r.tryCopy(ctx, &pb.CopySegmentRequest{LogPath: path})),
			errOf(r.tryCopy(ctx, &pb.CopySegmentRequest{LogPath: path, Metadata: mine})),
			errOf(r.tryCopy(ctx, &pb.CopySegmentRequest{LogPath: myPath, Metadata: theirs})),
			errOf(r.tryCopy(ctx, &pb.CopySegmentRequest{LogPath: myPath, Indexes: index})),
			errOf(r.upload(m, hundred(0).Bytes())),
			r.tryProduce(hosted, hundred(1)),
			errOf(r.Roll(ctx, &pb.RollRequest{Topic: hosted})),
			errOf(r.AlterConfigs(ctx, &pb.AlterConfigsRequest{Topic: hosted})),
			errOf(r.AdoptLog(ctx, &pb.AdoptLogRequest{Topic: hosted})),
			errOf(r.DeleteRecords(ctx, &pb.DeleteRecordsRequest{Topic: hosted})),
			errOf(r.DeleteLog(ctx, &pb.DeleteLogRequest{Topic: hosted})),
			errOf(r.DeleteSegment(ctx, &pb.DeleteSegmentRequest{SegmentId: m.RemoteLogSegmentId})),
			errOf(r.DeletePartition(ctx, &pb.DeletePartitionRequest{Topic: kafka, TopicId: topicID})),
		} {
			assert.Equal(t, denied, status.Code(err) == codes.PermissionDenied, fmt.Sprint(team, " call ", i, ": ", err))
		}
	}
	requireCode(t, codes.PermissionDenied, errOf(r.AlterConfigs(r.ctx, &pb.AlterConfigsRequest{})), "no one topic")
}
