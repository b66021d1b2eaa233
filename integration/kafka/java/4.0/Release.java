import java.io.File;
import java.nio.ByteBuffer;
import java.util.concurrent.ConcurrentHashMap;
import kafka.log.UnifiedLog;
import org.apache.kafka.common.record.MemoryRecords;
import org.apache.kafka.common.utils.Time;
import org.apache.kafka.server.common.RequestLocal;
import org.apache.kafka.storage.internals.log.AppendOrigin;
import org.apache.kafka.storage.internals.log.LogConfig;
import org.apache.kafka.storage.internals.log.LogDirFailureChannel;
import org.apache.kafka.storage.internals.log.LogOffsetsListener;
import org.apache.kafka.storage.internals.log.VerificationGuard;
import org.apache.kafka.storage.log.metrics.BrokerTopicStats;
import scala.Option;

/** Calls into Kafka 4.0's internals, which differ from release to release. */
final class Release {
  private static final BrokerTopicStats STATS = new BrokerTopicStats(false);

  private Release() {}

  static UnifiedLog open(File dir, LogConfig config, boolean clean) {
    return UnifiedLog.apply(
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
        Option.empty(),
        true,
        new ConcurrentHashMap<>(),
        false,
        LogOffsetsListener.NO_OP_OFFSETS_LISTENER);
  }

  static void append(UnifiedLog log, ByteBuffer batch) {
    log.appendAsLeader(
        MemoryRecords.readableRecords(batch),
        0,
        AppendOrigin.CLIENT,
        RequestLocal.noCaching(),
        VerificationGuard.SENTINEL);
  }

  /** Closes a log as a broker does when it stops. */
  static void close(UnifiedLog log) {
    log.close();
  }

  static void dumpLog(String[] args) {
    kafka.tools.DumpLogSegments.main(args);
  }
}
