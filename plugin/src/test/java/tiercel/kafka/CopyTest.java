package tiercel.kafka;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.protobuf.ByteString;
import io.grpc.Context;
import io.grpc.Status;
import java.io.RandomAccessFile;
import java.nio.file.Files;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.TimeUnit;
import java.util.concurrent.locks.LockSupport;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;
import tiercel.v1.CopySegmentResponse;
import tiercel.v1.IndexType;
import tiercel.v1.RemoteLogSegmentId;
import tiercel.v1.RemoteLogSegmentMetadata;
import tiercel.v1.UploadSegmentRequest;

class CopyTest extends PluginFixture {
  private static final RemoteLogSegmentMetadata METADATA =
      RemoteLogSegmentMetadata.newBuilder()
          .setRemoteLogSegmentId(
              RemoteLogSegmentId.newBuilder()
                  .setTopic("orders")
                  .setTopicId("AAECAwQFBgcICQoLDA0ODw")
                  .setPartition(2)
                  .setId("_-ECAwQFBgcICQoLDA0ODw"))
          .setStartOffset(100)
          .setEndOffset(199)
          .setMaxTimestampMs(1234)
          .setBrokerId(7)
          .setEventTimestampMs(5678)
          .putAllSegmentLeaderEpochs(Map.of(3, 100L, 4, 150L))
          .setSegmentSizeInBytes(SIZE)
          .build();

  private Optional<?> copy() throws Exception {
    return plugin.copyLogSegmentData(segment, files());
  }

  private static CopySegmentResponse progress(long bytes) {
    return CopySegmentResponse.newBuilder().setBytesDone(bytes).build();
  }

  @Test
  void copiesByPath() throws Exception {
    assertEquals(Optional.empty(), copy());
    var request = sidecar.copies.get(0);
    assertEquals(METADATA, request.getMetadata());
    assertEquals(dir + "/s.log", request.getLogPath());
    Map<IndexType, String> indexes = new HashMap<>();
    request
        .getIndexesList()
        .forEach(i -> indexes.put(i.getType(), i.getPath() + i.getData().toStringUtf8()));
    assertEquals(
        Map.of(
            IndexType.INDEX_TYPE_OFFSET, dir + "/s.index",
            IndexType.INDEX_TYPE_TIMESTAMP, dir + "/s.timeindex",
            IndexType.INDEX_TYPE_TRANSACTION, dir + "/s.txnindex",
            IndexType.INDEX_TYPE_PRODUCER_SNAPSHOT, dir + "/s.snapshot",
            IndexType.INDEX_TYPE_LEADER_EPOCH, EPOCHS),
        indexes);
    assertEquals("2147483647", sidecar.maxSegmentBytes);
  }

  @Test
  void uploadsEverythingAgainAfterAFailure() throws Exception {
    configure("shared.disk=false");
    List<List<UploadSegmentRequest>> attempts = new CopyOnWriteArrayList<>();
    sidecar.onUpload =
        (all, out) -> {
          attempts.add(all);
          if (attempts.size() == 1) {
            out.onError(Status.UNAVAILABLE.asException());
          } else {
            FakeSidecar.finishUpload(all, out);
          }
        };
    copy();
    assertEquals(2, attempts.size());
    assertEquals(attempts.get(0), attempts.get(1));
    assertEquals(METADATA, attempts.get(1).get(0).getMetadata());
    Map<IndexType, String> indexes = new HashMap<>();
    ByteString log = ByteString.EMPTY;
    for (var message : attempts.get(1)) {
      if (message.hasIndex()) {
        assertTrue(log.isEmpty(), "indexes come first");
        indexes.merge(
            message.getIndex().getType(),
            message.getIndex().getData().toStringUtf8(),
            String::concat);
      }
      log = log.concat(message.getData());
    }
    assertEquals(
        Map.of(
            IndexType.INDEX_TYPE_OFFSET, "",
            IndexType.INDEX_TYPE_TIMESTAMP, "times",
            IndexType.INDEX_TYPE_TRANSACTION, "aborts",
            IndexType.INDEX_TYPE_PRODUCER_SNAPSHOT, "producers",
            IndexType.INDEX_TYPE_LEADER_EPOCH, EPOCHS),
        indexes);
    assertArrayEquals(LOG, log.toByteArray());
  }

  @Test
  void copiesAnEmptySegmentWithItsOffsetRange() throws Exception {
    var files = files();
    Files.write(files.logSegment(), new byte[0]);
    var want = METADATA.toBuilder().setSegmentSizeInBytes(0).build();
    plugin.copyLogSegmentData(segment(0), files);
    assertEquals(want, sidecar.copies.get(0).getMetadata());

    configure("shared.disk=false");
    List<UploadSegmentRequest> sent = new CopyOnWriteArrayList<>();
    sidecar.onUpload =
        (all, out) -> {
          sent.addAll(all);
          FakeSidecar.finishUpload(all, out);
        };
    plugin.copyLogSegmentData(segment(0), files);
    assertEquals(want, sent.get(0).getMetadata());
    assertEquals(0, sent.stream().mapToInt(message -> message.getData().size()).sum());
  }

  @Test
  void aRetryIsLoggedBeforeTheCopyGivesUp() throws Throwable {
    sidecar.stop();
    var copy = inBackground(this::copy);
    eventually(() -> assertTrue(brokerLog().contains("Tiercel will try again to copy")));
    sidecar.start();
    assertEquals(Optional.empty(), copy.get());
  }

  @Test
  void anUploadThatIsNotReadTimesOut() throws Exception {
    configure("shared.disk=false", "copy.timeout.ms=2000");
    sidecar.acceptsUploads = false;
    sidecar.onUpload = sidecar::stall;
    assertFails("no progress for 2000 ms", this::copy);
    sidecar.cancelled.acquire();
  }

  @Test
  void anUploadThatIsRefusedEarlySaysWhy() {
    configure("shared.disk=false");
    sidecar.acceptsUploads = false;
    sidecar.onUpload = FakeSidecar.fail(Status.PERMISSION_DENIED);
    assertFails("PERMISSION_DENIED: the cause", this::copy);
  }

  @Test
  void anUploadWithAFileMissingFails() throws Exception {
    configure("shared.disk=false");
    var files = files();
    Files.delete(files.timeIndex());
    assertFails("s.timeindex", () -> plugin.copyLogSegmentData(segment, files));
  }

  @Test
  void refusesTheDefaultStore() {
    sidecar.defaultStore = true;
    assertFails("set the sidecar's store.url", this::copy);
    assertEquals(List.of(), sidecar.copies);
  }

  @Test
  void refusesASidecarThatRestartsOnTheDefaultStore() {
    sidecar.onCopy =
        (request, out) -> {
          sidecar.defaultStore = true;
          out.onError(Status.UNAVAILABLE.asException());
        };
    assertFails("default store", this::copy);
    assertEquals(1, sidecar.copies.size());
  }

  @Test
  void refusesASegmentTooLargeForKafka() throws Exception {
    var files = files();
    try (var log = new RandomAccessFile(files.logSegment().toFile(), "rw")) {
      log.setLength(1L << 31);
    }
    assertFails(
        "2147483648 bytes, too large for Kafka", () -> plugin.copyLogSegmentData(segment, files));
  }

  @Test
  void repeatsTheSameRequestAfterARestart() throws Exception {
    sidecar.onCopy = sidecar::stall;
    var copy = inBackground(this::copy);
    sidecar.stalled.acquire();
    sidecar.stop();
    sidecar.onCopy = FakeSidecar::finishCopy;
    sidecar.start();
    copy.get();
    assertEquals(2, sidecar.copies.size());
    assertEquals(sidecar.copies.get(0), sidecar.copies.get(1));
  }

  @Test
  void aSlowCopyOutlastsTheTimeoutWhileItAdvances() throws Exception {
    configure("copy.timeout.ms=2000");
    sidecar.onCopy =
        (request, out) -> {
          if (sidecar.copies.size() > 1) {
            FakeSidecar.finishCopy(request, out);
            return;
          }
          for (int done = 1; done <= 30; done++) {
            out.onNext(progress(done));
            LockSupport.parkNanos(TimeUnit.MILLISECONDS.toNanos(100));
          }
          out.onError(Status.UNAVAILABLE.asException());
        };
    copy();
    assertEquals(2, sidecar.copies.size());
  }

  @Test
  void givesUpOnACopyThatAlwaysFailsAtTheSamePlace() {
    configure("copy.timeout.ms=2000");
    sidecar.onCopy =
        (request, out) -> {
          out.onNext(progress(1000));
          out.onError(Status.UNAVAILABLE.withDescription("the store is down").asException());
        };
    assertFails("the store is down", this::copy);
    assertTrue(sidecar.copies.size() > 1);
  }

  @Test
  void aStalledCopyIsCancelled() throws Exception {
    configure("copy.timeout.ms=2000");
    sidecar.onCopy = sidecar::stall;
    assertFails("no progress for 2000 ms", this::copy);
    sidecar.cancelled.acquire();
  }

  @Test
  void reportsOfTheSamePositionAreNoProgress() {
    configure("copy.timeout.ms=2000");
    sidecar.onCopy =
        (request, out) -> {
          while (!Context.current().isCancelled()) {
            out.onNext(progress(1000));
            LockSupport.parkNanos(TimeUnit.MILLISECONDS.toNanos(100));
          }
        };
    assertFails("no progress for 2000 ms", this::copy);
  }

  @Test
  void anInterruptCancelsTheCopy() throws Exception {
    sidecar.onCopy = sidecar::stall;
    interruptWhenStalled();
    assertFails("interrupted", this::copy);
    assertTrue(Thread.interrupted());
    sidecar.cancelled.acquire();
  }

  @Test
  void closingThePluginEndsTheCopy() {
    sidecar.onCopy = sidecar::stall;
    inBackground(
        () -> {
          sidecar.stalled.acquire();
          plugin.close();
          return null;
        });
    assertFails("the plugin is closed", this::copy);
  }

  @ParameterizedTest
  @EnumSource(names = {"NOT_FOUND", "PERMISSION_DENIED", "DATA_LOSS", "ALREADY_EXISTS", "INTERNAL"})
  void aRefusalIsNotRetried(Status.Code code) {
    sidecar.onCopy = FakeSidecar.fail(code.toStatus());
    assertFails(code + ": the cause", this::copy);
    assertEquals(1, sidecar.copies.size());
  }

  @Test
  void successNeedsThisSegmentFinishedAndWhole() {
    var finished = FakeSidecar.finished(METADATA);
    for (var stored :
        List.of(
            RemoteLogSegmentMetadata.getDefaultInstance(),
            METADATA,
            finished.toBuilder().setSegmentSizeInBytes(SIZE - 1).build(),
            finished.toBuilder().clearRemoteLogSegmentId().build())) {
      sidecar.onCopy =
          (request, out) ->
              FakeSidecar.reply(out, CopySegmentResponse.newBuilder().setMetadata(stored).build());
      assertFails("bad reply", this::copy);
    }
  }
}
