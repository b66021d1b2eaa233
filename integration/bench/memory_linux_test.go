package bench

import (
	"bytes"
	"errors"
	"fmt"
	"io"
	"os"
	"slices"
	"testing"
	"time"

	"github.com/klauspost/compress/zstd"
	"github.com/stretchr/testify/require"
	"golang.org/x/sync/errgroup"
	"google.golang.org/grpc"
	"google.golang.org/grpc/codes"
	"google.golang.org/grpc/mem"
	"google.golang.org/grpc/status"
	"google.golang.org/protobuf/proto"

	"github.com/tiercel/tiercel/internal/ids"
	"github.com/tiercel/tiercel/internal/testenv"
	"github.com/tiercel/tiercel/localog/batch"
	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

// rawCodec sends encoded messages as they are, so that hundreds of calls can share one in memory.
type rawCodec struct{}

func (rawCodec) Name() string { return "proto" }

func (rawCodec) Marshal(message any) (mem.BufferSlice, error) {
	return mem.BufferSlice{mem.SliceBuffer(message.([]byte))}, nil
}

func (rawCodec) Unmarshal(mem.BufferSlice, any) error { return nil }

func encode(b *testing.B, message proto.Message) []byte {
	wire, err := proto.Marshal(message)
	require.NoError(b, err)
	return wire
}

// burst makes that many calls at once, over that many connections. Each must end with the wanted code.
func (s *server) burst(calls, connections int, method string, want codes.Code, messages func(call int) [][]byte) {
	conns := make([]*grpc.ClientConn, connections)
	for i := range conns {
		conns[i] = s.dial(stockClient)
		defer conns[i].Close()
	}
	var group errgroup.Group
	for i := range calls {
		toSend := messages(i)
		group.Go(func() error {
			both := &grpc.StreamDesc{ClientStreams: true, ServerStreams: true}
			stream, err := conns[i%connections].NewStream(s.b.Context(), both, method, grpc.ForceCodecV2(rawCodec{}))
			if err != nil {
				return err
			}
			for _, message := range toSend {
				_ = stream.SendMsg(message) // RecvMsg returns the reason for a failure.
			}
			for err = stream.CloseSend(); err == nil; {
				err = stream.RecvMsg(nil)
			}
			if errors.Is(err, io.EOF) {
				err = nil
			}
			if status.Code(err) != want {
				return fmt.Errorf("call %d: want %v, got %w", i, want, status.Convert(err).Err())
			}
			return nil
		})
	}
	require.NoError(s.b, group.Wait())
}

func same(messages ...[]byte) func(int) [][]byte { return func(int) [][]byte { return messages } }

// memoryLoad prepares its data once, and returns what is done to each new sidecar.
type memoryLoad struct {
	name    string
	prepare preparation
}

type preparation = func(*testing.B) func(*server)

// BenchmarkMemory reports the peak RSS of a sidecar with default settings under
// loads that are hard on memory. With -peer, choose rows that the peer survives.
func BenchmarkMemory(b *testing.B) {
	r := newRig(b, 8*gib)
	for _, load := range slices.Concat(compressedLoads(), largeRequestLoads(), manyElementLoads()) {
		b.Run(load.name, func(b *testing.B) {
			apply := load.prepare(b)
			againstPeer(b, min(*rounds, 3), func(program string) figures {
				s := r.in(b).emptySidecar(program)
				defer s.stop()
				began := time.Now()
				apply(s)
				return figures{peakRSS: testenv.PeakMiB(s.pid), seconds: time.Since(began).Seconds()}
			})
		})
	}
}

const (
	appendMethod = pb.LogService_Append_FullMethodName
	memoryTopic  = "heavy"
)

// zeros returns one record with a value of that many MiB.
func zeros(mebibytes int) []batch.Record {
	return []batch.Record{{Timestamp: 1000, Value: make([]byte, mebibytes*mib)}}
}

func (s *server) alter(key, value string) {
	request := &pb.AlterConfigsRequest{Topic: memoryTopic, Set: map[string]string{key: value}}
	s.burst(1, 1, pb.AdminService_AlterConfigs_FullMethodName, codes.OK, same(encode(s.b, request)))
}

func appending(calls, connections int, want codes.Code, request func(b *testing.B) []byte) preparation {
	return func(b *testing.B) func(*server) {
		wire := request(b)
		return func(s *server) { s.burst(calls, connections, appendMethod, want, same(wire)) }
	}
}

func appendOf(b *testing.B, batches []byte) []byte {
	return encode(b, &pb.AppendRequest{Topic: memoryTopic, Batches: batches})
}

func compressedLoads() []memoryLoad {
	bomb := func(codec batch.Codec, mebibytes int, options ...zstd.EOption) func(*testing.B) []byte {
		return func(b *testing.B) []byte { return appendOf(b, compressed(b, codec, zeros(mebibytes), options...)) }
	}
	searching := func(calls int, remote bool) preparation {
		return func(b *testing.B) func(*server) {
			wire := bomb(batch.Gzip, 255)(b)
			search := encode(b, &pb.ListOffsetsRequest{Topic: memoryTopic, TimestampMs: new(int64(1000))})
			return func(s *server) {
				s.alter("retention.ms", "-1")
				s.burst(1, 1, appendMethod, codes.OK, same(wire))
				if remote {
					s.moveToRemote()
				}
				s.burst(calls, calls, pb.LogService_ListOffsets_FullMethodName, codes.OK, same(search))
			}
		}
	}
	return []memoryLoad{
		{"gzip_1", appending(1, 1, codes.OK, bomb(batch.Gzip, 255))},
		{"gzip_10", appending(10, 10, codes.OK, bomb(batch.Gzip, 255))},
		{"gzip_200", appending(200, 200, codes.OK, bomb(batch.Gzip, 255))},
		{"zstd_widest_window_50", appending(50, 50, codes.OK, bomb(batch.Zstd, 255, zstd.WithWindowSize(128*mib)))},
		{"lz4_200", appending(200, 200, codes.OK, bomb(batch.LZ4, 200))},
		{"snappy_200", appending(200, 200, codes.OK, bomb(batch.Snappy, 19))},
		{"search_local_3", searching(3, false)},
		{"search_remote_3", searching(3, true)},
		{"search_local_100", searching(100, false)},
	}
}

// moveToRemote waits until the first record is only in the bucket.
func (s *server) moveToRemote() {
	s.alter("local.retention.bytes", "0")
	conn := s.dial(stockClient)
	defer conn.Close()
	logs := pb.NewLogServiceClient(conn)
	_, err := logs.Roll(s.b.Context(), &pb.RollRequest{Topic: memoryTopic})
	require.NoError(s.b, err)
	require.Eventually(s.b, func() bool {
		offsets, _ := logs.ListOffsets(s.b.Context(), &pb.ListOffsetsRequest{Topic: memoryTopic})
		return offsets.GetLocalLogStartOffset() > 0
	}, 2*time.Minute, 50*time.Millisecond)
}

func largeRequestLoads() []memoryLoad {
	// Most of the crowds are refused by the log, after they have been read and
	// checked, so that a round does not write tens of GiB.
	refused := func(wire []byte) []byte {
		return append(wire, 0x38, 1) // expected_base_offset = 1
	}
	filled := func(size int, records []batch.Record) func(*testing.B) []byte {
		one := batch.Encode(nil, records)
		return func(b *testing.B) []byte { return appendOf(b, bytes.Repeat(one, size/len(one))) }
	}
	full := filled(63*mib, textRecords(1000))
	fullRefused := func(b *testing.B) []byte { return refused(full(b)) }
	loose := func(b *testing.B) []byte {
		one := encode(b, &pb.AppendRequest{Records: []*pb.Record{{Value: make([]byte, 29)}}})
		return append(appendOf(b, nil), bytes.Repeat(one, 2_000_000)...)
	}
	return []memoryLoad{
		{"63MiB_10", appending(10, 10, codes.OK, full)},
		{"63MiB_300", appending(300, 300, codes.FailedPrecondition, fullRefused)},
		{"63MiB_300_on_one_connection", appending(300, 1, codes.FailedPrecondition, fullRefused)},
		{"1MiB_1000", appending(1000, 100, codes.OK, filled(mib, textRecords(1000)))},
		{"tiny_batches_10", appending(10, 10, codes.OK, filled(63*mib, make([]batch.Record, 1)))},
		{"two_million_records_10", appending(10, 10, codes.OK, loose)},
		{"inline_index_100", func(b *testing.B) func(*server) {
			index := &pb.SegmentIndex{Source: &pb.SegmentIndex_Data{Data: make([]byte, 63*mib)}}
			wire := encode(b, &pb.CopySegmentRequest{LogPath: "/outside.log", Indexes: []*pb.SegmentIndex{index}})
			return func(s *server) {
				s.burst(100, 100, pb.SegmentService_CopySegment_FullMethodName, codes.PermissionDenied, same(wire))
			}
		}},
		{"upload_50", func(b *testing.B) func(*server) {
			log := batch.Encode(nil, zeros(63))
			data := encode(b, &pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Data{Data: log}})
			return func(s *server) {
				s.burst(50, 50, pb.SegmentService_UploadSegment_FullMethodName, codes.OK, func(int) [][]byte {
					id := &pb.RemoteLogSegmentId{Topic: "uploads", TopicId: "AAAAAAAAAAAAAAAAAAAABQ", Id: ids.NewID().String()}
					m := &pb.RemoteLogSegmentMetadata{
						RemoteLogSegmentId: id, MaxTimestampMs: 1000, SegmentSizeInBytes: int64(len(log)),
						SegmentLeaderEpochs: map[int32]int64{0: 0},
					}
					return [][]byte{encode(b, &pb.UploadSegmentRequest{Part: &pb.UploadSegmentRequest_Metadata{Metadata: m}}), data}
				})
			}
		}},
	}
}

// longPolls has 4,000 fetches wait for records that never come.
func longPolls(partitions int) preparation {
	return func(b *testing.B) func(*server) {
		request := &pb.FetchRequest{MaxWaitMs: new(int64(5000))}
		for partition := range int32(partitions) {
			request.Partitions = append(request.Partitions,
				&pb.FetchPartition{Topic: memoryTopic, Partition: partition, Offset: 1})
		}
		return func(s *server) {
			s.burst(partitions, 1, appendMethod, codes.OK, func(i int) [][]byte {
				return [][]byte{encode(b, &pb.AppendRequest{Topic: memoryTopic, Partition: int32(i), Records: []*pb.Record{{}}})}
			})
			s.burst(4000, 40, pb.LogService_Fetch_FullMethodName, codes.OK, same(encode(b, request)))
		}
	}
}

func manyElementLoads() []memoryLoad {
	emptyRecords := func(b *testing.B) []byte {
		return append(appendOf(b, nil), bytes.Repeat(encode(b, &pb.AppendRequest{Records: []*pb.Record{{}}}), 30*mib)...)
	}
	return []memoryLoad{
		{"empty_records_1", appending(1, 1, codes.InvalidArgument, emptyRecords)},
		{"empty_records_100", appending(100, 100, codes.InvalidArgument, emptyRecords)},
		{"long_polls_of_20_partitions_4000", longPolls(20)},
		{"long_polls_of_50_partitions_4000", longPolls(50)},
		{"widest_fetch_200", func(b *testing.B) func(*server) {
			request := &pb.FetchRequest{}
			for partition := range int32(10_000) {
				request.Partitions = append(request.Partitions, &pb.FetchPartition{Topic: memoryTopic, Partition: partition})
			}
			// The last entry repeats the first, so the fetch fails after all of it has been parsed.
			request.Partitions[9_999].Partition = 0
			wire := encode(b, request)
			return func(s *server) {
				s.burst(200, 200, pb.LogService_Fetch_FullMethodName, codes.InvalidArgument, same(wire))
			}
		}},
	}
}

// BenchmarkRetentionChange shortens the retention of a topic with 5,000 partitions,
// each with a tiered segment, and waits until all have dropped that segment.
func BenchmarkRetentionChange(b *testing.B) {
	partitions := int(scaled[int64](5000))
	r := newRig(b, gib)
	againstPeer(b, min(*rounds, 3), func(program string) figures {
		s := r.emptySidecar(program)
		defer s.stop()
		conn := s.dial(stockClient)
		defer conn.Close()
		logs, ctx := pb.NewLogServiceClient(conn), b.Context()
		s.alter("retention.ms", "-1")
		var group errgroup.Group
		group.SetLimit(16)
		for partition := range int32(partitions) {
			group.Go(func() error {
				_, err := logs.Append(ctx, &pb.AppendRequest{Topic: memoryTopic, Partition: partition, Records: []*pb.Record{{}}})
				if err == nil {
					_, err = logs.Roll(ctx, &pb.RollRequest{Topic: memoryTopic, Partition: partition})
				}
				return err
			})
		}
		require.NoError(b, group.Wait())
		s.awaitPartitions(conn, partitions, func(p *pb.PartitionStatus) bool { return p.RemoteSegments == 1 })

		before, began := testenv.PeakMiB(s.pid), time.Now()
		descriptors := s.watchDescriptors()
		s.alter("retention.ms", "1")
		s.awaitPartitions(conn, partitions, func(p *pb.PartitionStatus) bool { return p.RemoteSegments == 0 })
		return figures{
			peakRSS: testenv.PeakMiB(s.pid), peakRSS + " before": before,
			"descriptors": descriptors(), seconds: time.Since(began).Seconds(),
		}
	})
}

// awaitPartitions waits until GetStatus shows that many partitions as done.
func (s *server) awaitPartitions(conn *grpc.ClientConn, want int, done func(*pb.PartitionStatus) bool) {
	for count, deadline := 0, time.Now().Add(20*time.Minute); count < want; {
		require.True(s.b, time.Now().Before(deadline), "only %d of %d partitions are done", count, want)
		time.Sleep(2 * time.Second)
		count = 0
		for request, more := (&pb.GetStatusRequest{}), true; more; more = request.PageToken != "" {
			page, err := pb.NewAdminServiceClient(conn).GetStatus(s.b.Context(), request)
			require.NoError(s.b, err)
			for _, p := range page.Partitions {
				if done(p) {
					count++
				}
			}
			request.PageToken = page.NextPageToken
		}
	}
}

// watchDescriptors counts the server's open descriptors every 50 ms. The result stops it, and returns the most seen.
func (s *server) watchDescriptors() func() float64 {
	result := make(chan float64)
	go func() {
		for most, ticks := 0, time.Tick(50*time.Millisecond); ; {
			open, _ := os.ReadDir(fmt.Sprintf("/proc/%d/fd", s.pid))
			most = max(most, len(open))
			select {
			case result <- float64(most):
				return
			case <-s.b.Context().Done():
				return
			case <-ticks:
			}
		}
	}()
	return func() float64 { return <-result }
}

// BenchmarkHeapPacing has 500 clients read 3 MiB of remote history each, with the
// sidecar's pacing of Go's collector and with Go's default.
func BenchmarkHeapPacing(b *testing.B) {
	const readers, readBytes = 500, 3 * mib
	r := newRig(b, 2*gib)
	history := r.tiered("history", 4, scaled[int64](gib/4))
	reading := func(name, gogc string) side {
		return side{name, func() figures {
			r.gogc = gogc
			s := r.sidecar()
			defer s.stop()
			return s.measure(readers*readBytes, func() {
				s.burst(readers, readers, pb.LogService_Fetch_FullMethodName, codes.OK, func(i int) [][]byte {
					// The last readers start early enough to get their full share.
					offset := (history.endOffset - 2*readBytes/recordBytes) / readers * int64(i)
					partitions := []*pb.FetchPartition{{Topic: history.topic, Offset: offset}}
					return [][]byte{encode(b, &pb.FetchRequest{MaxBytes: readBytes, Partitions: partitions})}
				})
			})
		}}
	}
	t := compare(b, min(*rounds, 3), reading("paced", ""), reading("GOGC=100", "100"))
	t.ratio(peakRSS, "paced", "GOGC=100")
	t.ratio(cpuPerGiB, "paced", "GOGC=100")
}
