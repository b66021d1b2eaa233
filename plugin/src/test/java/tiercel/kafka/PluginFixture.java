package tiercel.kafka;

import static org.junit.jupiter.api.Assertions.assertThrowsExactly;
import static org.junit.jupiter.api.Assertions.assertTrue;

import com.google.protobuf.ByteString;
import java.io.ByteArrayOutputStream;
import java.io.IOException;
import java.io.PrintStream;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.HashMap;
import java.util.Map;
import java.util.Optional;
import java.util.Random;
import java.util.concurrent.Callable;
import java.util.concurrent.Future;
import java.util.concurrent.FutureTask;
import org.apache.kafka.common.TopicIdPartition;
import org.apache.kafka.common.Uuid;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentId;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.junit.jupiter.api.AfterEach;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.function.Executable;
import org.junit.jupiter.api.io.TempDir;

/** A plugin, a fake sidecar and one segment, fresh for each test. */
abstract class PluginFixture {
  static final int SIZE = 12 << 20;
  static final byte[] LOG = new byte[SIZE];
  static final String EPOCHS = "0\n2\n3 0\n4 150\n";
  static final Uuid TOPIC_ID = Uuid.fromString("AAECAwQFBgcICQoLDA0ODw");
  static final Uuid SEGMENT_ID = Uuid.fromString("_-ECAwQFBgcICQoLDA0ODw");

  static {
    new Random(1).nextBytes(LOG);
  }

  @TempDir Path dir;
  final FakeSidecar sidecar = new FakeSidecar();
  final TiercelRemoteStorageManager plugin = new TiercelRemoteStorageManager();
  final RemoteLogSegmentMetadata segment = segment(SIZE);
  private final ByteArrayOutputStream brokerLog = new ByteArrayOutputStream();
  private final PrintStream standardError = System.err;

  @BeforeEach
  void start() throws IOException {
    System.setErr(new PrintStream(brokerLog, true, StandardCharsets.UTF_8));
    sidecar.log = ByteString.copyFrom(LOG);
    sidecar.start();
    configure();
  }

  @AfterEach
  void stop() throws IOException, InterruptedException {
    System.setErr(standardError);
    standardError.print(brokerLog());
    plugin.close();
    sidecar.close();
  }

  /** Returns what the plugin has logged in this test. */
  String brokerLog() {
    return brokerLog.toString(StandardCharsets.UTF_8);
  }

  /** Takes key=value settings. */
  void configure(String... settings) {
    Map<String, Object> all = new HashMap<>(Map.of("address", sidecar.address(), "broker.id", 7));
    for (String setting : settings) {
      String[] pair = setting.split("=", 2);
      all.put(pair[0], pair[1]);
    }
    plugin.configure(all);
  }

  static RemoteLogSegmentMetadata segment(int size) {
    var id = new RemoteLogSegmentId(new TopicIdPartition(TOPIC_ID, 2, "orders"), SEGMENT_ID);
    return new RemoteLogSegmentMetadata(
        id, 100, 199, 1234, 7, 5678, size, Map.of(3, 100L, 4, 150L));
  }

  LogSegmentData files() throws IOException {
    return new LogSegmentData(
        Files.write(dir.resolve("s.log"), LOG),
        Files.writeString(dir.resolve("s.index"), ""),
        Files.writeString(dir.resolve("s.timeindex"), "times"),
        Optional.of(Files.writeString(dir.resolve("s.txnindex"), "aborts")),
        Files.writeString(dir.resolve("s.snapshot"), "producers"),
        ByteBuffer.wrap(EPOCHS.getBytes(StandardCharsets.UTF_8)));
  }

  /** Expects the checked exception, and not its subclass for "not found". It must be logged. */
  void assertFails(String part, Executable action) {
    assertLogged(part, assertThrowsExactly(RemoteStorageException.class, action));
  }

  void assertLogged(String part, Exception e) {
    assertContains(part, e);
    assertTrue(brokerLog().contains(e.getMessage()), "not logged: " + e.getMessage());
  }

  /** Repeats an assertion until it holds. The test's own timeout ends the wait. */
  static void eventually(Executable assertion) throws Throwable {
    while (true) {
      try {
        assertion.execute();
        return;
      } catch (AssertionError | RemoteStorageException notYet) {
        Thread.sleep(20);
      }
    }
  }

  static void assertContains(String part, Exception e) {
    assertTrue(e.getMessage().contains(part), e.getMessage());
  }

  static <T> Future<T> inBackground(Callable<T> work) {
    FutureTask<T> task = new FutureTask<>(work);
    new Thread(task).start();
    return task;
  }

  /** Interrupts this thread once the sidecar is stalling. */
  void interruptWhenStalled() {
    Thread caller = Thread.currentThread();
    inBackground(
        () -> {
          sidecar.stalled.acquire();
          caller.interrupt();
          return null;
        });
  }
}
