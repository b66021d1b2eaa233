package tiercel.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.grpc.Status;
import java.io.RandomAccessFile;
import java.net.InetAddress;
import java.net.ServerSocket;
import java.nio.file.Files;
import java.nio.file.Path;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.EnumSource;

/**
 * The calls that Kafka makes on threads that the rest of the broker needs. The request timeout is
 * an hour here, so a call that waits for it fails by the test's own timeout.
 */
class FailFastTest extends PluginFixture {
  private static final String HOUR = "request.timeout.ms=3600000";

  enum UrgentCall {
    DELETE,
    FOLLOWER_EPOCHS,
    FOLLOWER_SNAPSHOT,
    TIMESTAMP_SEARCH_INDEX,
    TIMESTAMP_SEARCH_DATA
  }

  @BeforeEach
  void waitForAnHour() {
    configure(HOUR);
  }

  private void make(UrgentCall call) throws Exception {
    Thread thread = Thread.currentThread();
    String name = thread.getName();
    if (call.name().startsWith("TIMESTAMP_SEARCH")) {
      thread.setName("data-plane-kafka-request-handler-3");
    }
    try {
      switch (call) {
        case DELETE -> plugin.deleteLogSegmentData(segment);
        case FOLLOWER_EPOCHS -> plugin.fetchIndex(segment, IndexType.LEADER_EPOCH).close();
        case FOLLOWER_SNAPSHOT -> plugin.fetchIndex(segment, IndexType.PRODUCER_SNAPSHOT).close();
        case TIMESTAMP_SEARCH_INDEX -> plugin.fetchIndex(segment, IndexType.TIMESTAMP).close();
        case TIMESTAMP_SEARCH_DATA -> plugin.fetchLogSegment(segment, 0).close();
      }
    } finally {
      thread.setName(name);
    }
  }

  @ParameterizedTest
  @EnumSource
  void failsWhileNothingListensAndWorksAfterwards(UrgentCall call) throws Throwable {
    sidecar.stop();
    assertFails("UNAVAILABLE", () -> make(call));
    sidecar.start();
    eventually(() -> make(call));
  }

  /** The tests' JVM looks names up in a file that does not exist, so no query is sent. */
  @ParameterizedTest
  @EnumSource
  void failsWhenTheAddressDoesNotResolve(UrgentCall call) {
    configure(HOUR, "address=absent.invalid:7405");
    assertFails("Unable to resolve host absent.invalid", () -> make(call));
  }

  @Test
  void doesNotWaitForALookupThatHangs() throws Exception {
    // Opening a named pipe blocks until it has a writer.
    Path hosts = Path.of(System.getProperty("jdk.net.hosts.file"));
    Files.deleteIfExists(hosts);
    assertEquals(0, new ProcessBuilder("mkfifo", hosts.toString()).start().waitFor());
    try {
      configure("request.timeout.ms=500", "address=hanging.invalid:7405");
      assertFails("no progress for 500 ms", () -> make(UrgentCall.DELETE));
      plugin.close();
    } finally {
      var writer = new RandomAccessFile(hosts.toFile(), "rw");
      Files.delete(hosts);
      writer.close();
    }
  }

  @ParameterizedTest
  @EnumSource(names = {"DELETE", "TIMESTAMP_SEARCH_DATA"})
  void aSidecarThatAcceptsAndHangsIsWaitedForOnce(UrgentCall call) throws Exception {
    // The kernel accepts connections to this socket, and nothing ever reads them.
    try (var hung = new ServerSocket(0, 50, InetAddress.getByName("127.0.0.1"))) {
      configure(HOUR, "address=127.0.0.1:" + hung.getLocalPort());
      assertFails("no progress for 5000 ms", () -> make(call));
      for (int partition = 0; partition < 100; partition++) {
        assertFails("not tried", () -> make(call));
      }
      plugin.close();
    }
  }

  @Test
  void makesOnlyAFewAttempts() {
    sidecar.onDelete = FakeSidecar.fail(Status.UNAVAILABLE);
    assertFails("UNAVAILABLE", () -> make(UrgentCall.DELETE));
    // Five attempts take 250 ms, with the pauses between them.
    assertTrue(sidecar.deletes.size() <= 5, sidecar.deletes.size() + " attempts");
  }

  @Test
  void aFailedReadDoesNotFailADelete() throws Exception {
    sidecar.onIndex = FakeSidecar.fail(Status.UNAVAILABLE);
    assertFails("UNAVAILABLE", () -> make(UrgentCall.FOLLOWER_EPOCHS));
    make(UrgentCall.DELETE);
    assertEquals(1, sidecar.deletes.size());
  }
}
