import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.Map;
import org.apache.kafka.server.util.KafkaScheduler;
import org.apache.kafka.storage.internals.log.LogConfig;
import org.apache.kafka.storage.internals.log.ProducerStateManagerConfig;

/** Kafka's log code, without a broker around it. */
final class Logs {
  static final int DAY_MS = 86_400_000;
  static final KafkaScheduler SCHEDULER = new KafkaScheduler(1);
  static final ProducerStateManagerConfig PRODUCERS = new ProducerStateManagerConfig(DAY_MS, false);

  static {
    SCHEDULER.startup();
  }

  private Logs() {}

  /** Appends a file's batches as the leader, that many times, syncs, and prints the nanoseconds. */
  static void write(String dir, String input, int times, Map<String, String> settings)
      throws IOException {
    ByteBuffer batches = ByteBuffer.wrap(Files.readAllBytes(Path.of(input)));
    var log = Release.open(new File(dir), new LogConfig(settings), true);
    long began = System.nanoTime();
    for (int i = 0; i < times; i++) {
      for (int at = 0, size; at < batches.limit(); at += size) {
        size = 12 + batches.getInt(at + 8);
        // An earlier round's append has set the base offset.
        Release.append(log, batches.putLong(at, 0).slice(at, size));
      }
    }
    log.flush(false);
    System.out.println(System.nanoTime() - began);
    Release.close(log);
  }

  /** Recovers a log as after a crash, and prints its records, without transaction markers. */
  static void read(String dir) throws IOException {
    var log = Release.open(new File(dir), new LogConfig(Map.of()), false);
    for (var segment : log.logSegments()) {
      for (var batch : segment.log().batches()) {
        if (!batch.isControlBatch()) {
          batch.forEach(r -> Driver.print(r.offset(), r.timestamp(), r.key(), r.value()));
        }
      }
    }
    Release.close(log);
  }

  /** Recovers a log as after a crash, and prints the nanoseconds and its end offset. */
  static void recover(String dir) throws IOException {
    long began = System.nanoTime();
    var log = Release.open(new File(dir), new LogConfig(Map.of()), false);
    System.out.println(System.nanoTime() - began + " " + log.logEndOffset());
    Release.close(log);
  }
}
