package tiercel.kafka;

import io.grpc.Status;
import io.grpc.StatusException;
import java.io.IOException;
import java.io.InputStream;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata.CustomMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import tiercel.v1.GetSegmentRequest;
import tiercel.v1.ReadIndexRequest;
import tiercel.v1.SegmentServiceGrpc;

/**
 * Tiers a broker's segments through the Tiercel sidecar named by {@code rsm.config.address}.
 *
 * <p>Every failure is logged, and thrown as a {@link RemoteStorageException}, or as an {@link
 * IOException} from a stream. After an unchecked exception Kafka would not clean up, and an Error
 * would end its task for good, in silence. An interrupt cancels the call and stays set.
 *
 * <p>Copies and consumers' reads run on threads that Kafka keeps for tiered storage, so they wait
 * for a sidecar that is restarting. The other calls run on threads that the rest of the broker
 * needs, so they {@link FailFast}.
 */
public final class TiercelRemoteStorageManager implements RemoteStorageManager {
  private static final Logger LOG = LoggerFactory.getLogger(TiercelRemoteStorageManager.class);

  /** One of Kafka's calls. It is given its own description, for messages. */
  private interface Operation<T> {
    T run(String work)
        throws StatusException, IOException, InterruptedException, RemoteStorageException;
  }

  private volatile Settings settings;
  private volatile Sidecar sidecar;
  private volatile RetryPolicy consumerReads;

  // These are separate, so that reads from a slow store do not make a delete fail.
  private volatile RetryPolicy urgentReads;
  private volatile RetryPolicy deletes;

  /** Kafka calls this, and then {@link #configure}. */
  public TiercelRemoteStorageManager() {}

  /** Checks the settings. It neither resolves the sidecar's address nor connects to it. */
  @Override
  public void configure(Map<String, ?> configs) {
    try {
      Settings parsed = Settings.parse(configs);
      close();
      settings = parsed;
      consumerReads = RetryPolicy.until(parsed.requestTimeout());
      urgentReads = new FailFast(parsed.requestTimeout());
      deletes = new FailFast(parsed.requestTimeout());
      sidecar = new Sidecar(parsed);
      LOG.info("Tiering through Tiercel with {}", parsed);
    } catch (RuntimeException | Error e) {
      Failures.report("start", e);
      throw e;
    }
  }

  @Override
  public Optional<CustomMetadata> copyLogSegmentData(
      RemoteLogSegmentMetadata segment, LogSegmentData data) throws RemoteStorageException {
    return perform(
        "copy",
        segment,
        work -> {
          new Copy(sidecar, settings, work, Messages.metadata(segment), data).run();
          // The id alone finds the segment, so Kafka needs to store no custom metadata.
          return Optional.empty();
        });
  }

  @Override
  public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int start)
      throws RemoteStorageException {
    return fetchLogSegment(segment, start, Integer.MAX_VALUE);
  }

  @Override
  public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int start, int last)
      throws RemoteStorageException {
    return perform(
        "read",
        segment,
        work -> {
          long size = segment.segmentSizeInBytes();
          if (start < 0 || start > size || last < start) {
            throw new IOException(
                "positions %d to %d are not a range of its %d bytes".formatted(start, last, size));
          }
          RetryPolicy policy = onRequestHandler() ? urgentReads : consumerReads;
          long end = Math.min(size, last + 1L);
          var range = new SegmentFrames.Range(Messages.id(segment), size, end, policy.timeout());
          try {
            return FrameStream.open(policy, work, sidecar.read(range, start));
          } catch (StatusException e) {
            throw new RemoteResourceNotFoundException(Failures.report(work, notFound(e)), e);
          }
        });
  }

  @Override
  public InputStream fetchIndex(RemoteLogSegmentMetadata segment, IndexType type)
      throws RemoteStorageException {
    return perform(
        "read the " + type + " index of", segment, work -> openIndex(work, segment, type));
  }

  /** Kafka deletes a removed topic's segments one by one, on the thread that applies metadata. */
  @Override
  public void deleteLogSegmentData(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
    perform(
        "delete",
        segment,
        work -> {
          Delete delete = new Delete(sidecar, deletes.timeout(), Messages.id(segment));
          return deletes.run(work, delete::run);
        });
  }

  @Override
  public void close() {
    if (sidecar != null) {
      sidecar.close();
    }
  }

  private InputStream openIndex(String work, RemoteLogSegmentMetadata segment, IndexType type)
      throws StatusException, IOException, InterruptedException, RemoteResourceNotFoundException {
    // Only a follower that is catching up reads these, on a thread that replicates many partitions.
    boolean forFollower = type == IndexType.LEADER_EPOCH || type == IndexType.PRODUCER_SNAPSHOT;
    RetryPolicy policy = forFollower || onRequestHandler() ? urgentReads : consumerReads;
    var id = Messages.id(segment);
    var request =
        ReadIndexRequest.newBuilder().setSegmentId(id).setType(Messages.indexType(type)).build();
    try {
      return FrameStream.open(policy, work, new IndexFrames(sidecar, policy.timeout(), request));
    } catch (StatusException e) {
      StatusException absent = notFound(e);
      if (type != IndexType.TRANSACTION) {
        throw new RemoteResourceNotFoundException(Failures.report(work, absent), absent);
      }
      // Kafka takes "not found" to mean that nothing was aborted, which is usual and no failure.
      // That must not be said of a segment that is lost, so check that the segment exists.
      if (!isKnownToHaveNoAborts(segment)) {
        var lookup = GetSegmentRequest.newBuilder().setSegmentId(id).build();
        policy.run(
            work,
            () -> sidecar.ask(SegmentServiceGrpc.getGetSegmentMethod(), lookup, policy.timeout()));
      }
      throw new RemoteResourceNotFoundException(Failures.describe(work, absent), absent);
    }
  }

  /** Saves a request to the store. It uses reflection because Kafka 3.9 lacks the method. */
  private static boolean isKnownToHaveNoAborts(RemoteLogSegmentMetadata segment) {
    try {
      return (Boolean) segment.getClass().getMethod("isTxnIdxEmpty").invoke(segment);
    } catch (ReflectiveOperationException absent) {
      return false;
    }
  }

  /** Returns the failure if it is NOT_FOUND, and otherwise throws it. */
  private static StatusException notFound(StatusException failure) throws StatusException {
    if (failure.getStatus().getCode() != Status.Code.NOT_FOUND) {
      throw failure;
    }
    return failure;
  }

  /**
   * Kafka 3.9 searches by timestamp on the threads that serve every client's requests. Only the
   * thread's name tells such a read from a consumer's. Later releases use the tiered storage pool.
   */
  private static boolean onRequestHandler() {
    return Thread.currentThread().getName().contains("kafka-request-handler");
  }

  private <T> T perform(String verb, RemoteLogSegmentMetadata segment, Operation<T> operation)
      throws RemoteStorageException {
    String work = verb + " a segment";
    try {
      if (sidecar == null) {
        throw new IllegalStateException("the plugin was not configured");
      }
      work =
          "%s segment %s of %s (topic id %s, offsets %d to %d) through %s"
              .formatted(
                  verb,
                  segment.remoteLogSegmentId().id(),
                  segment.topicIdPartition().topicPartition(),
                  segment.topicIdPartition().topicId(),
                  segment.startOffset(),
                  segment.endOffset(),
                  settings.address());
      return operation.run(work);
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
      throw new RemoteStorageException(Failures.report(work, e), e);
    } catch (StatusException | IOException | RuntimeException | Error e) {
      throw new RemoteStorageException(Failures.report(work, e), e);
    }
  }
}
