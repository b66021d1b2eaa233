import java.io.FileInputStream;
import java.io.FileNotFoundException;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.nio.file.StandardCopyOption;
import java.util.Map;
import java.util.Optional;
import org.apache.kafka.common.utils.Utils;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata.CustomMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteResourceNotFoundException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageException;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;

/**
 * The baseline of a benchmark: a plugin that keeps segments in rsm.config.dir and checks nothing.
 * With its files in the page cache, it shows what Kafka's own remote reads cost.
 */
public final class FileStore implements RemoteStorageManager {
  private Path root;

  @Override
  public void configure(Map<String, ?> configs) {
    root = Path.of(configs.get("dir").toString());
  }

  @Override
  public Optional<CustomMetadata> copyLogSegmentData(
      RemoteLogSegmentMetadata segment, LogSegmentData data) throws RemoteStorageException {
    try {
      Path dir = Files.createDirectories(dir(segment));
      var files =
          Map.of(
              "LOG",
              data.logSegment(),
              "OFFSET",
              data.offsetIndex(),
              "TIMESTAMP",
              data.timeIndex());
      for (var file : files.entrySet()) {
        Files.copy(
            file.getValue(), dir.resolve(file.getKey()), StandardCopyOption.REPLACE_EXISTING);
      }
      return Optional.empty();
    } catch (IOException e) {
      throw new RemoteStorageException(e);
    }
  }

  @Override
  public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int start)
      throws RemoteStorageException {
    return open(segment, "LOG", start);
  }

  @Override
  public InputStream fetchLogSegment(RemoteLogSegmentMetadata segment, int start, int last)
      throws RemoteStorageException {
    throw new RemoteStorageException("brokers do not read bounded ranges");
  }

  @Override
  public InputStream fetchIndex(RemoteLogSegmentMetadata segment, IndexType type)
      throws RemoteStorageException {
    return open(segment, type.name(), 0);
  }

  @Override
  public void deleteLogSegmentData(RemoteLogSegmentMetadata segment) throws RemoteStorageException {
    try {
      Utils.delete(dir(segment).toFile());
    } catch (IOException e) {
      throw new RemoteStorageException(e);
    }
  }

  @Override
  public void close() {}

  private Path dir(RemoteLogSegmentMetadata segment) {
    return root.resolve(segment.remoteLogSegmentId().id().toString());
  }

  private InputStream open(RemoteLogSegmentMetadata segment, String name, int start)
      throws RemoteStorageException {
    try {
      var file = new FileInputStream(dir(segment).resolve(name).toFile());
      file.getChannel().position(start);
      return file;
    } catch (FileNotFoundException e) {
      throw new RemoteResourceNotFoundException(e);
    } catch (IOException e) {
      throw new RemoteStorageException(e);
    }
  }
}
