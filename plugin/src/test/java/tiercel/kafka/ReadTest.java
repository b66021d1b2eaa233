package tiercel.kafka;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.protobuf.ByteString;
import io.grpc.Status;
import java.io.IOException;
import java.io.InputStream;
import java.io.InterruptedIOException;
import java.util.Arrays;
import java.util.List;
import java.util.Map;
import java.util.concurrent.atomic.AtomicInteger;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.EnumSource;
import tiercel.v1.ReadIndexResponse;
import tiercel.v1.ReadSegmentRequest;
import tiercel.v1.ReadSegmentResponse;

class ReadTest extends PluginFixture {
  private static final long FIRST = SegmentFrames.FIRST_CALL_BYTES;
  private static final long AHEAD = SegmentFrames.MAX_AHEAD_BYTES;

  private static byte[] all(InputStream stream) throws IOException {
    try (stream) {
      return stream.readAllBytes();
    }
  }

  private List<Long> lengthsAsked() {
    return sidecar.reads.stream().map(ReadSegmentRequest::getLength).toList();
  }

  private static ReadIndexResponse indexFrame(String text) {
    return ReadIndexResponse.newBuilder().setData(ByteString.copyFromUtf8(text)).build();
  }

  private void stallAfterTenBytes() {
    sidecar.onRead =
        (request, out) -> {
          out.onNext(sidecar.frame(0, 10).build());
          sidecar.stall(request, out);
        };
  }

  @ParameterizedTest
  @CsvSource({
    "0,0,1",
    "5,9,10",
    "1000,3000000,3000001",
    "12582911,12582912,12582912",
    "7,2147483647,12582912",
    "12582912,2147483647,12582912"
  })
  void theEndIsInclusiveAndClamped(int start, int last, int end) throws Exception {
    assertArrayEquals(
        Arrays.copyOfRange(LOG, start, end), all(plugin.fetchLogSegment(segment, start, last)));
  }

  @ParameterizedTest
  @CsvSource({"-1,5", "6,5", "12582913,12582914"})
  void refusesWhatIsNotARange(int start, int last) {
    assertFails("not a range", () -> plugin.fetchLogSegment(segment, start, last));
  }

  @Test
  void anEmptySegmentIsReadAsEmpty() throws Exception {
    sidecar.log = ByteString.EMPTY;
    assertEquals(0, all(plugin.fetchLogSegment(segment(0), 0)).length);
    assertEquals(0, all(plugin.fetchLogSegment(segment(0), 0, 0)).length);
  }

  @Test
  void singleBytesAreUnsigned() throws Exception {
    try (InputStream in = plugin.fetchLogSegment(segment, 0, 99)) {
      for (int i = 0; i < 100; i++) {
        assertEquals(LOG[i] & 0xff, in.read());
      }
      assertEquals(-1, in.read());
      assertEquals(-1, in.read());
    }
  }

  @Test
  void aTypicalFetchIsOneSmallCall() throws Exception {
    try (InputStream in = plugin.fetchLogSegment(segment, 4096)) {
      in.skipNBytes(16 << 10);
      in.readNBytes(1 << 20);
    }
    assertEquals(List.of(FIRST), lengthsAsked());
  }

  @Test
  void callsGrowWithWhatHasBeenRead() throws Exception {
    assertArrayEquals(LOG, all(plugin.fetchLogSegment(segment, 0)));
    assertEquals(List.of(FIRST, FIRST, 2 * FIRST, AHEAD, SIZE - 4 * FIRST - AHEAD), lengthsAsked());
  }

  @Test
  void aLargeReadIsAskedForAtOnce() throws Exception {
    try (InputStream in = plugin.fetchLogSegment(segment, 0)) {
      in.readNBytes(new byte[10 << 20], 0, 10 << 20);
    }
    assertEquals(List.of(FIRST, (10 << 20) - FIRST), lengthsAsked());
  }

  @Test
  void continuesAcrossFetchMaxBytes() throws Exception {
    sidecar.fetchMaxBytes = 300_001;
    assertArrayEquals(LOG, all(plugin.fetchLogSegment(segment, 0)));
    assertEquals(42, sidecar.reads.size());
  }

  @Test
  void continuesFromTheSameByteAfterARestart() throws Exception {
    stallAfterTenBytes();
    InputStream in = plugin.fetchLogSegment(segment, 0);
    sidecar.stop();
    sidecar.onRead = sidecar::serve;
    var rest = inBackground(() -> all(in));
    sidecar.start();
    assertArrayEquals(LOG, rest.get());
    assertEquals(10, sidecar.reads.get(1).getStartPosition());
  }

  @Test
  void aBadReplyIsNeverTheEndOfTheData() throws Exception {
    var empty = ReadSegmentResponse.getDefaultInstance();
    for (var second :
        List.of(
            empty,
            sidecar.frame(10, 20).build(),
            sidecar.frame(10, 20).setNextPosition(30).build(),
            sidecar.frame(10, 20).setNextPosition(20).setSegmentSizeInBytes(20).build(),
            sidecar.frame(10, 2 << 20).setNextPosition(2 << 20).build(),
            empty.toBuilder().setNextPosition(10).build())) {
      sidecar.onRead =
          (request, out) -> {
            if (request.getStartPosition() == 0) {
              out.onNext(sidecar.frame(0, 10).build());
            }
            FakeSidecar.reply(out, second);
          };
      try (InputStream in = plugin.fetchLogSegment(segment, 0)) {
        assertThrows(IOException.class, in::readAllBytes);
        sidecar.onRead = sidecar::serve;
        assertThrows(IOException.class, in::read, "the failure stays");
      }
    }
  }

  @Test
  void refusesASegmentTooLargeForKafka() {
    sidecar.onRead =
        (request, out) ->
            FakeSidecar.reply(
                out,
                sidecar
                    .frame(0, 10)
                    .setNextPosition(10)
                    .setSegmentSizeInBytes((1L << 32) + SIZE)
                    .build());
    assertFails("too large for Kafka", () -> plugin.fetchLogSegment(segment, 0));
  }

  @Test
  void closingCancels() throws Exception {
    stallAfterTenBytes();
    InputStream in = plugin.fetchLogSegment(segment, 0);
    in.close();
    sidecar.cancelled.acquire();
    assertContains("closed", assertThrows(IOException.class, in::read));
  }

  /** Together they abandon several times the direct memory that the test's JVM has. */
  @Test
  void abandonedStreamsHoldNoMemory() throws Exception {
    for (int i = 0; i < 200; i++) {
      try (InputStream in = plugin.fetchLogSegment(segment, i)) {
        in.skipNBytes(FIRST);
        byte[] buffer = new byte[4 << 20];
        assertTrue(in.read(buffer) > 0);
        assertEquals(LOG[i + (int) FIRST], buffer[0]);
      }
    }
  }

  @Test
  void aStalledReadTimesOut() throws Exception {
    configure("request.timeout.ms=2000");
    stallAfterTenBytes();
    InputStream in = plugin.fetchLogSegment(segment, 0);
    assertLogged("no progress for 2000 ms", assertThrows(IOException.class, in::readAllBytes));
    sidecar.cancelled.acquire();
  }

  @Test
  void anInterruptCancelsTheRead() throws Exception {
    stallAfterTenBytes();
    InputStream in = plugin.fetchLogSegment(segment, 0);
    interruptWhenStalled();
    assertThrows(InterruptedIOException.class, in::readAllBytes);
    assertTrue(Thread.interrupted());
    sidecar.cancelled.acquire();
  }

  @Test
  void anInterruptBetweenReadsCancelsToo() throws Exception {
    stallAfterTenBytes();
    InputStream in = plugin.fetchLogSegment(segment, 0);
    Thread.currentThread().interrupt();
    assertThrows(InterruptedIOException.class, in::readAllBytes);
    assertTrue(Thread.interrupted());
    sidecar.cancelled.acquire();
  }

  @Test
  void whatIsAbsentIsNotFound() {
    sidecar.onRead = FakeSidecar.fail(Status.NOT_FOUND);
    sidecar.onIndex = FakeSidecar.fail(Status.NOT_FOUND);
    var notFound = RemoteResourceNotFoundException.class;
    assertLogged("NOT_FOUND", assertThrows(notFound, () -> plugin.fetchLogSegment(segment, 0)));
    for (IndexType type : IndexType.values()) {
      var e = assertThrows(notFound, () -> plugin.fetchIndex(segment, type));
      // Most segments have no transaction index, so its absence is no failure.
      assertEquals(type != IndexType.TRANSACTION, brokerLog().contains(e.getMessage()));
    }
  }

  @Test
  void aLostSegmentIsNotMistakenForOneWithoutAborts() {
    sidecar.onIndex = FakeSidecar.fail(Status.NOT_FOUND);
    sidecar.onGet = FakeSidecar.fail(Status.NOT_FOUND);
    assertFails("NOT_FOUND", () -> plugin.fetchIndex(segment, IndexType.TRANSACTION));
  }

  @Test
  void aSegmentIsNotLookedUpIfKafkaKnowsThatItHasNoAborts() {
    class FromKafka4 extends RemoteLogSegmentMetadata {
      FromKafka4() {
        super(segment.remoteLogSegmentId(), 100, 199, 1234, 7, 5678, SIZE, Map.of(3, 100L));
      }

      public boolean isTxnIdxEmpty() {
        return true;
      }
    }
    sidecar.onIndex = FakeSidecar.fail(Status.NOT_FOUND);
    sidecar.onGet = FakeSidecar.fail(Status.INTERNAL);
    assertThrows(
        RemoteResourceNotFoundException.class,
        () -> plugin.fetchIndex(new FromKafka4(), IndexType.TRANSACTION));
  }

  @ParameterizedTest
  @EnumSource(
      names = {"DATA_LOSS", "UNIMPLEMENTED", "PERMISSION_DENIED", "OUT_OF_RANGE", "UNKNOWN"})
  void noOtherFailureIsNotFound(Status.Code code) {
    sidecar.onRead = FakeSidecar.fail(code.toStatus());
    sidecar.onIndex = FakeSidecar.fail(code.toStatus());
    assertFails(code + ": the cause", () -> plugin.fetchLogSegment(segment, 0));
    assertFails(code + ": the cause", () -> plugin.fetchIndex(segment, IndexType.TRANSACTION));
  }

  @ParameterizedTest
  @EnumSource
  void readsEachIndex(IndexType type) throws Exception {
    sidecar.onIndex =
        (request, out) -> FakeSidecar.reply(out, indexFrame(request.getType().name()));
    assertArrayEquals(("INDEX_TYPE_" + type).getBytes(), all(plugin.fetchIndex(segment, type)));
  }

  @Test
  void anEmptyIndexExists() throws Exception {
    assertEquals(0, all(plugin.fetchIndex(segment, IndexType.OFFSET)).length);
  }

  @Test
  void anIndexThatBreaksOffIsCompleted() throws Exception {
    AtomicInteger calls = new AtomicInteger();
    sidecar.onIndex =
        (request, out) -> {
          if (calls.incrementAndGet() == 1) {
            out.onNext(indexFrame("abc"));
            out.onError(Status.UNAVAILABLE.asException());
          } else {
            out.onNext(indexFrame("ab"));
            FakeSidecar.reply(out, indexFrame("cdef"));
          }
        };
    assertArrayEquals("abcdef".getBytes(), all(plugin.fetchIndex(segment, IndexType.OFFSET)));
  }

  @Test
  void aDamagedIndexIsNeverCutShort() throws Exception {
    sidecar.onIndex =
        (request, out) -> {
          out.onNext(indexFrame("abc"));
          out.onError(Status.DATA_LOSS.asException());
        };
    InputStream in = plugin.fetchIndex(segment, IndexType.OFFSET);
    assertLogged("DATA_LOSS", assertThrows(IOException.class, () -> all(in)));
  }
}
