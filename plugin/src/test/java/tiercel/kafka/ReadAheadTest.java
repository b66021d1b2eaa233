package tiercel.kafka;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.protobuf.ByteString;
import io.grpc.Status;
import io.grpc.StatusRuntimeException;
import java.io.IOException;
import java.io.InputStream;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.Future;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.ValueSource;
import tiercel.v1.ReadSegmentRequest;
import tiercel.v1.ReadSegmentResponse;

/** Fetches that follow one another, as a consumer's do. */
class ReadAheadTest extends PluginFixture {
  private static final int FETCH = 1 << 20;

  /** From one fetch's start to the next: a batch is cut short, and read again. */
  private static final int STEP = FETCH - 20_000;

  private void fetch(int start, int length) throws Exception {
    try (InputStream in = plugin.fetchLogSegment(segment, start)) {
      assertArrayEquals(
          Arrays.copyOfRange(LOG, start, Math.min(SIZE, start + length)), in.readNBytes(length));
    }
  }

  private void replay(int from, int to) throws Exception {
    for (int start = from; start < to; start += STEP) {
      fetch(start, FETCH);
    }
  }

  private long bytesAsked() {
    return sidecar.reads.stream().mapToLong(ReadSegmentRequest::getLength).sum();
  }

  @Test
  void aReplayAsksForEachByteOnce() throws Exception {
    replay(0, SIZE);
    assertEquals(SIZE, bytesAsked());
    assertEquals(5, sidecar.reads.size());
  }

  @Test
  void withoutMemoryEachFetchIsACall() throws Exception {
    configure("read.ahead.bytes=0");
    replay(0, 5 * STEP);
    assertEquals(5 * SegmentFrames.FIRST_CALL_BYTES, bytesAsked());
  }

  @Test
  void theThirdFetchIsOnItsWayBeforeItIsAskedFor() throws Exception {
    fetch(0, FETCH);
    sidecar.onRead =
        (request, out) -> {
          if (request.getStartPosition() < 2 * FETCH) {
            sidecar.serve(request, out);
          } else {
            sidecar.stall(request, out);
          }
        };
    fetch(STEP, FETCH);
    sidecar.stalled.acquire();
    // No fetch resumes the read, so it expires.
    sidecar.cancelled.acquire();
  }

  @Test
  void aReplayIsNotEvictedByASingleFetch() throws Exception {
    configure("read.ahead.bytes=" + SegmentFrames.HELD_BYTES);
    replay(0, 2 * STEP);
    fetch(SIZE - 10, 5);
    replay(2 * STEP, SIZE);
    assertEquals(SIZE + 10, bytesAsked());
  }

  @Test
  void aReadThatReachedTheEndIsNotKept() throws Exception {
    configure("read.ahead.bytes=" + SegmentFrames.HELD_BYTES);
    replay(0, SIZE);
    replay(0, SIZE);
    assertEquals(2L * SIZE, bytesAsked());
  }

  @Test
  void anotherSegmentNeverGetsThisOnesData() throws Exception {
    replay(0, STEP);
    var id = new RemoteLogSegmentId(segment.topicIdPartition(), Uuid.ONE_UUID);
    var other = new RemoteLogSegmentMetadata(id, 100, 199, 1234, 7, 5678, SIZE, Map.of(3, 100L));
    sidecar.log = ByteString.copyFrom(new byte[SIZE]);
    try (InputStream in = plugin.fetchLogSegment(other, STEP)) {
      assertArrayEquals(new byte[100], in.readNBytes(100));
    }
  }

  @Test
  void aClosedStreamLeavesItsSuccessorAlone() throws Exception {
    InputStream first = plugin.fetchLogSegment(segment, 0);
    first.close();
    try (InputStream second = plugin.fetchLogSegment(segment, 5)) {
      first.close();
      assertThrows(IOException.class, first::read);
      fetch(7, 3 * FETCH);
      assertArrayEquals(Arrays.copyOfRange(LOG, 5, SIZE), second.readAllBytes());
    }
  }

  @Test
  void aReplayGoesOnAcrossARestart() throws Exception {
    replay(0, 3 * STEP);
    sidecar.stop();
    sidecar.start();
    replay(3 * STEP, SIZE);
  }

  @Test
  void damageAheadFailsOnlyTheFetchThatReachesIt() throws Exception {
    sidecar.onRead =
        (request, out) -> {
          if (request.getStartPosition() < 2 * FETCH) {
            sidecar.serve(request, out);
          } else {
            out.onError(Status.DATA_LOSS.asException());
          }
        };
    replay(0, 2 * STEP);
    fetch(2 * STEP, 1000);
    assertContains("DATA_LOSS", assertThrows(IOException.class, () -> fetch(2 * STEP, FETCH)));
    sidecar.onRead = sidecar::serve;
    replay(2 * STEP, SIZE);
  }

  @ParameterizedTest
  @ValueSource(longs = {Long.MAX_VALUE, 300_001})
  void concurrentReadersGetTheRightBytes(long fetchMaxBytes) throws Exception {
    configure("read.ahead.bytes=" + 3 * SegmentFrames.HELD_BYTES);
    sidecar.fetchMaxBytes = fetchMaxBytes;
    List<Future<?>> readers = new ArrayList<>();
    for (int seed = 0; seed < 4; seed++) {
      Random random = new Random(seed);
      readers.add(
          inBackground(
              () -> {
                for (int i = 0, start = 0; i < 60; i++) {
                  int length = 1 + random.nextInt(2 * FETCH);
                  fetch(start, length);
                  start = Math.floorMod(start + length - random.nextInt(FETCH), SIZE);
                }
                return null;
              }));
    }
    for (Future<?> reader : readers) {
      reader.get();
    }
  }

  @Test
  void theParserAgreesWithProtobuf() throws Exception {
    ByteString rest =
        ReadSegmentResponse.newBuilder()
            .setNextPosition(1L << 40)
            .setSegmentSizeInBytes(0)
            .build()
            .toByteString();
    ByteString unknown = ByteString.fromHex("7a03616263");
    for (int size : List.of(0, 1, 32_764, 32_768, 100_000)) {
      ByteString data = sidecar.frame(0, size).build().toByteString();
      for (ByteString wire : List.of(data, rest.concat(data), data.concat(unknown).concat(rest))) {
        assertEquals(ReadSegmentResponse.parseFrom(wire), new ReplyParser().parse(wire.newInput()));
      }
      ByteString cut = rest.concat(data).substring(0, rest.size() + data.size() - 1);
      var failure =
          assertThrows(StatusRuntimeException.class, () -> new ReplyParser().parse(cut.newInput()));
      assertTrue(failure.getMessage().contains("malformed"));
    }
  }
}
