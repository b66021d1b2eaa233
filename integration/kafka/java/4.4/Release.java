import java.io.File;
import java.io.IOException;
import java.nio.ByteBuffer;
import java.util.Optional;
import org.apache.kafka.common.record.internal.MemoryRecords;
import org.apache.kafka.common.utils.Time;
import org.apache.kafka.storage.internals.log.LogConfig;
import org.apache.kafka.storage.internals.log.LogDirFailureChannel;
import org.apache.kafka.storage.internals.log.UnifiedLog;
import org.apache.kafka.storage.log.metrics.BrokerTopicStats;
import org.apache.kafka.tools.DumpLogSegments;

/** Calls into Kafka 4.4's internals, which differ from release to release. */
final class Release {
  private static final BrokerTopicStats STATS = new BrokerTopicStats(false);

  private Release() {}

  static UnifiedLog open(File dir, LogConfig config, boolean clean) throws IOException {
    return UnifiedLog.create(
        dir,
        config,
        0,
        0,
        Logs.SCHEDULER,
        STATS,
        Time.SYSTEM,
        Logs.DAY_MS,
        Logs.PRODUCERS,
        Logs.DAY_MS,
        new LogDirFailureChannel(1),
        clean,
        Optional.empty());
  }

  static void append(UnifiedLog log, ByteBuffer batch) throws IOException {
    log.appendAsLeader(MemoryRecords.readableRecords(batch), 0);
  }

  /** Closes a log as a broker does when it stops. */
  static void close(UnifiedLog log) {
    log.prepareActiveSegmentForClose();
    log.close();
  }

  static void dumpLog(String[] args) throws Exception {
    DumpLogSegments.main(args);
  }
}
