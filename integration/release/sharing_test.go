package release_test

import (
	"fmt"
	"testing"

	"github.com/stretchr/testify/assert"
	"github.com/stretchr/testify/require"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/status"

	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func TestLargeCurrentBinaryTakesOverWhatTheReleaseStored(t *testing.T) {
	eachCoding(t, func(c *cluster) { c.checkTakeOver(c.released, c.current) })
}

func TestLargeReleaseTakesOverWhatTheCurrentBinaryStored(t *testing.T) {
	eachCoding(t, func(c *cluster) { c.checkTakeOver(c.current, c.released) })
}

// checkTakeOver has the binary writer store an uploaded partition and a hosted log. The binary successor then reads,
// verifies, restores, adopts and deletes them.
func (c *cluster) checkTakeOver(writer, successor string) {
	t, ownerDir := c.t, c.t.TempDir()
	uploaded, hosted := textRecords("broker", 0, 8), textRecords("owner", 0, 8)
	owner := c.start(writer, ownerDir)
	owner.call(writer, "upload", "--all", partitionDir(t, brokerTopic, uploaded[:4], uploaded[4:]))
	owner.tier(hostedTopic, hosted[:4])
	owner.tier(hostedTopic, hosted[4:])
	// With no sidecar running, only gc can change the bucket.
	owner.stop()
	c.requireGCRemovesOnlyALeftover(successor)

	require.Equal(t, 4, c.verify(successor))
	s := c.start(successor, t.TempDir())
	for topic, records := range map[string][]batch.Record{brokerTopic: uploaded, hostedTopic: hosted} {
		c.requireRestores(successor, topic, records)
		s.requireConsumes(successor, topic, records)
		s.requireConsumes(writer, topic, records)
	}

	// The owner is still running when its log is adopted, and has a record that it has not tiered.
	owner = c.start(writer, ownerDir)
	owner.append(hostedTopic, encode(textRecords("lost", 8, 1)...))
	require.Contains(t, s.call(successor, "adopt", "--topic", hostedTopic), "the next record gets offset 8")
	owner.awaitFenced(hostedTopic)
	hosted = append(hosted, textRecords("successor", 8, 4)...)
	s.tier(hostedTopic, hosted[8:])
	s.requireConsumes(successor, hostedTopic, hosted)
	c.start(writer, t.TempDir()).requireConsumes(writer, hostedTopic, hosted)
	c.requireRestores(writer, hostedTopic, hosted)

	brokerSegments, hostedSegments := s.segments(brokerTopic), s.segments(hostedTopic)
	require.Len(t, brokerSegments, 2)
	s.call(successor, "segments", "delete", "--topic", brokerTopic, "--", brokerSegments[0].RemoteLogSegmentId.Id)
	_, err := s.DeleteRecords(t.Context(), &pb.DeleteRecordsRequest{Topic: hostedTopic, BeforeOffset: 4})
	require.NoError(t, err)
	c.awaitRemoval(brokerSegments[0], hostedSegments[0])
	reader := c.start(writer, t.TempDir())
	reader.requireConsumes(writer, brokerTopic, uploaded[4:])
	reader.requireConsumes(writer, hostedTopic, hosted[4:])

	_, err = s.DeleteLog(t.Context(), &pb.DeleteLogRequest{Topic: hostedTopic})
	require.NoError(t, err)
	c.awaitRemoval(hostedSegments...)
	require.Equal(t, 1, c.verify(writer))
}

// awaitFenced waits until a former owner refuses appends. It learns of the adoption after its log has grown.
func (s *sidecar) awaitFenced(topic string) {
	s.t.Helper()
	await(s.t, func(c *assert.CollectT) {
		_, err := s.Append(s.t.Context(),
			&pb.AppendRequest{Topic: topic, Records: []*pb.Record{{Value: []byte("lost")}}})
		require.Equal(c, codes.FailedPrecondition, status.Code(err), "%v", err)
		require.ErrorContains(c, err, "adopt")
	})
}

// Each binary is killed with records that are not tiered, an altered setting, a delete that it has accepted, and a
// copy that is half done. The next binary must go on with all of them.
func TestLargeDataDirectoryIsUpgradedAndRolledBack(t *testing.T) {
	eachCoding(t, func(c *cluster) {
		t, dataDir, root := c.t, c.t.TempDir(), c.t.TempDir()
		var hosted []batch.Record
		checkPredecessorsWork := func(*sidecar) {}
		for generation, binary := range []string{c.released, c.current, c.released} {
			s := c.start(binary, dataDir, "segment.roots="+root, "store.upload.part.bytes=5MiB",
				"store.upload.concurrency=1")
			checkPredecessorsWork(s)
			author, next := fmt.Sprint("generation", generation), int64(len(hosted))
			hosted = append(hosted, textRecords(author, next, 4)...)
			s.tier(hostedTopic, hosted[next:])
			if generation == 2 {
				break
			}
			hosted = append(hosted, textRecords(author, next+4, 1)...)
			s.append(hostedTopic, encode(hosted[next+4]))
			s.alter(author, map[string]string{"retention.ms": "123456789"})
			doomed, err := s.copy(brokerSegment(t, root, author, 0, noisyBatches(0, 1, 10)))
			require.NoError(t, err)
			log := noisyBatches(1, 12, 1_000_000)
			request := brokerSegment(t, root, author, 1, log)
			awaitStall := stallThirdPart(t, c.proxy)
			go func() { _, _ = s.copy(request) }()
			awaitStall()
			c.proxy.SetHook(func(testenv.Request) testenv.Fault { return testenv.Deny() })
			_, err = s.DeleteSegment(t.Context(), &pb.DeleteSegmentRequest{SegmentId: doomed.RemoteLogSegmentId})
			require.NoError(t, err)
			s.kill()

			sent := recordDataParts(c.proxy)
			checkPredecessorsWork = func(s *sidecar) {
				s.requireConsumes(binary, hostedTopic, hosted)
				require.Contains(t, s.call(binary, "configs", "--describe", "--topic", author),
					"retention.ms=123456789")
				c.awaitRemoval(doomed)
				copied, err := s.copy(request)
				require.NoError(t, err)
				stored, err := s.read(copied.RemoteLogSegmentId)
				require.NoError(t, err)
				require.Equal(t, digest(log), digest(stored))
				// Other copies may start again. The release drops a newer journal, and the current binary replaces the
				// release's compressed or encrypted parts if they are longer than the part size.
				if binary == c.released && c.coding == "plain" {
					require.Equal(t, []string{"3"}, sent())
				}
			}
		}
		for _, binary := range []string{c.released, c.current} {
			require.GreaterOrEqual(t, c.verify(binary), 5, "three hosted segments, and the two resumed copies")
			c.requireRestores(binary, hostedTopic, hosted)
		}
	})
}

func TestLargeReleaseIgnoresTheTailAndCannotAdoptALogThatWaitsForIt(t *testing.T) {
	eachCoding(t, func(c *cluster) {
		const acked = "acked"
		t, records := c.t, textRecords("owner", 0, 5)
		owner := c.start(c.current, t.TempDir())
		owner.alter(hostedTopic, map[string]string{"remote.tail.ms": "1000"})
		owner.tier(hostedTopic, records[:4])
		owner.append(hostedTopic, encode(records[4]))
		owner.stop()
		require.Equal(t, 1, c.verify(c.released))
		c.requireGCRemovesOnlyALeftover(c.released)
		c.requireRestores(c.released, hostedTopic, records[:4])
		c.requireRestores(c.current, hostedTopic, records)

		s := c.start(c.current, t.TempDir())
		s.alter(acked, map[string]string{"remote.tail.ack": "true"})
		s.append(acked, encode(records[0]))
		release := c.start(c.released, t.TempDir())
		_, err := release.AdoptLog(t.Context(), &pb.AdoptLogRequest{Topic: acked})
		require.ErrorContains(t, err, "upgrade Tiercel")
		require.Contains(t, release.call(c.released, "adopt", "--topic", hostedTopic), "the next record gets offset 4")
	})
}
