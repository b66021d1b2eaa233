package tiercel.kafka;

import io.grpc.Status;
import io.grpc.StatusException;
import java.io.IOException;
import java.io.InputStream;
import java.time.Duration;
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
import tiercel.v1.DeleteSegmentRequest;
import tiercel.v1.GetSegmentRequest;
import tiercel.v1.ReadIndexRequest;
import tiercel.v1.SegmentServiceGrpc;

/**
 * Tiers a broker's segments through the Tiercel sidecar named by {@code rsm.config.address}.
 *
 * <p>Every failure is a {@link RemoteStorageException}, or an {@link IOException} from a stream:
 * after an unchecked one Kafka would not clean up. An interrupt cancels the call and stays set.
 */
public final class TiercelRemoteStorageManager implements RemoteStorageManager {
  private static final Logger LOG = LoggerFactory.getLogger(TiercelRemoteStorageManager.class);

  /** How long a delete waits for a sidecar that the last delete waited for in vain. */
  private static final Duration BRIEF_PATIENCE = Duration.ofMillis(200);

  private volatile Settings settings;
  private volatile Sidecar sidecar;
  private volatile Long deleteGaveUpAt;

  /** Kafka calls this, and then {@link #configure}. */
  public TiercelRemoteStorageManager() {}

  /** Checks the settings. The sidecar need not be up. */
  @Override
  public void configure(Map<String, ?> configs) {
    Settings parsed = Settings.parse(configs);
    close();
    settings = parsed;
    sidecar = new Sidecar(parsed);
    LOG.info("Tiering through Tiercel with {}", parsed);
  }

  @Override
  public Optional<CustomMetadata> copyLogSegmentData(
      RemoteLogSegmentMetadata segment, LogSegmentData data) throws RemoteStorageException {
    return checked(
        work("copy", segment),
        () -> {
          new Copy(sidecar, settings, Messages.metadata(segment), data).run();
          // The id alone finds the segment, so Kafka has nothing to keep for us.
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
    String work = work("read", segment);
    long size = segment.segmentSizeInBytes();
    if (start < 0 || start > size || last < start) {
      throw new RemoteStorageException(
          "Tiercel cannot %s: positions %d to %d are not a range of its %d bytes"
              .formatted(work, start, last, size));
    }
    long end = Math.min(size, last + 1L);
    return open(
        work, sidecar.read(new SegmentFrames.Range(Messages.id(segment), size, end), start));
  }

  @Override
  public InputStream fetchIndex(RemoteLogSegmentMetadata segment, IndexType type)
      throws RemoteStorageException {
    String work = work("read the " + type + " index of", segment);
    var request =
        ReadIndexRequest.newBuilder()
            .setSegmentId(Messages.id(segment))
            .setType(Messages.indexType(type))
            .build();
    try {
      return open(work, new IndexFrames(sidecar, settings.requestTimeout(), request));
    } catch (RemoteResourceNotFoundException e) {
      // Kafka takes this for "nothing was aborted", which a lost segment does not show.
      if (type == IndexType.TRANSACTION && !segment.isTxnIdxEmpty()) {
        checked(work, () -> getSegment(segment));
      }
      throw e;
    }
  }

  @Override
  public void deleteLogSegmentData(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
    checked(work("delete", segment), () -> delete(segment));
  }

  @Override
  public void close() {
    if (sidecar != null) {
      sidecar.close();
    }
  }

  /**
   * Kafka deletes a topic on the thread that applies cluster metadata, and tries once. So a delete
   * waits out a restart of the sidecar, but a hundred partitions do not each wait out its absence.
   */
  private Void delete(RemoteLogSegmentMetadata segment)
      throws StatusException, IOException, InterruptedException {
    var request = DeleteSegmentRequest.newBuilder().setSegmentId(Messages.id(segment)).build();
    Duration timeout = settings.requestTimeout();
    Long gaveUpAt = deleteGaveUpAt;
    boolean away = gaveUpAt != null && System.nanoTime() - gaveUpAt < timeout.toNanos();
    Duration patience = away ? BRIEF_PATIENCE : timeout;
    try {
      new Retry(sidecar, patience)
          .run(
              () -> {
                // A sidecar that answers this is not hung, and gets its time for the delete.
                sidecar.refuseDefaultStore(patience, "the segment would stay in the real one");
                return sidecar.ask(SegmentServiceGrpc.getDeleteSegmentMethod(), request, timeout);
              });
    } catch (StatusException e) {
      if (Failures.isTransient(e.getStatus())
          || e.getStatus().getCode() == Status.Code.DEADLINE_EXCEEDED) {
        deleteGaveUpAt = System.nanoTime();
      }
      throw e;
    }
    deleteGaveUpAt = null;
    return null;
  }

  private Object getSegment(RemoteLogSegmentMetadata segment)
      throws StatusException, IOException, InterruptedException {
    var request = GetSegmentRequest.newBuilder().setSegmentId(Messages.id(segment)).build();
    Duration timeout = settings.requestTimeout();
    return new Retry(sidecar, timeout)
        .run(() -> sidecar.ask(SegmentServiceGrpc.getGetSegmentMethod(), request, timeout));
  }

  private InputStream open(String work, FrameStream.Source source) throws RemoteStorageException {
    try {
      return checked(
          work, () -> FrameStream.open(sidecar, settings.requestTimeout(), work, source));
    } catch (RemoteStorageException e) {
      if (e.getCause() instanceof StatusException failed
          && failed.getStatus().getCode() == Status.Code.NOT_FOUND) {
        throw new RemoteResourceNotFoundException(e.getMessage(), failed);
      }
      throw e;
    }
  }

  private String work(String verb, RemoteLogSegmentMetadata segment) throws RemoteStorageException {
    if (sidecar == null) {
      throw new RemoteStorageException("Tiercel's plugin was not configured");
    }
    return "%s segment %s of %s (offsets %d to %d) through %s"
        .formatted(
            verb,
            segment.remoteLogSegmentId().id(),
            segment.topicIdPartition().topicPartition(),
            segment.startOffset(),
            segment.endOffset(),
            settings.address());
  }

  private static <T> T checked(String work, Retry.Attempt<T> action) throws RemoteStorageException {
    try {
      return action.run();
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
      throw new RemoteStorageException(Failures.describe(work, e), e);
    } catch (StatusException | IOException | RuntimeException e) {
      throw new RemoteStorageException(Failures.describe(work, e), e);
    }
  }
}
