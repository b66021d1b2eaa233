package tiercel.kafka;

import com.google.protobuf.ByteString;
import io.grpc.StatusException;
import java.io.IOException;
import java.io.InputStream;
import java.io.InterruptedIOException;
import java.time.Duration;
import java.util.Objects;

/**
 * Frames from the sidecar as a stream. Kafka takes the end of a stream for the end of the data and
 * would skip the rest, so a stream that has failed or been closed throws from then on.
 */
final class FrameStream extends InputStream {
  /** Where frames come from. After a failure and a cancel, next goes on from the same byte. */
  interface Source {
    /** Returns a frame that is not empty, or null at the end. The reader wants that many bytes. */
    ByteString next(int wanted) throws StatusException, InterruptedException;

    /** Ends the call in flight, if there is one. */
    void cancel();

    /** Says that the reader, who has seen no failure, is done, and left so much of its frame. */
    default void finish(int unread) {
      cancel();
    }
  }

  private final Sidecar sidecar;
  private final Duration patience;
  private final String work;
  private final Source source;

  /** Null at the end. */
  private ByteString frame = ByteString.EMPTY;

  private int used;
  private IOException failure;
  private boolean closed;

  /** False after anything was thrown, even an Error, since a frame may have gone missing. */
  private boolean inStep = true;

  private FrameStream(Sidecar sidecar, Duration patience, String work, Source source) {
    this.sidecar = sidecar;
    this.patience = patience;
    this.work = work;
    this.source = source;
  }

  /** Waits for the first frame, because only the opening call can tell Kafka "not found". */
  static InputStream open(Sidecar sidecar, Duration patience, String work, Source source)
      throws StatusException, IOException, InterruptedException {
    FrameStream stream = new FrameStream(sidecar, patience, work, source);
    stream.advance(0);
    return stream;
  }

  @Override
  public int read() throws IOException {
    return fill(1) ? frame.byteAt(used++) & 0xff : -1;
  }

  @Override
  public int read(byte[] buffer, int offset, int length) throws IOException {
    Objects.checkFromIndexSize(offset, length, buffer.length);
    if (length == 0) {
      return 0;
    }
    if (!fill(length)) {
      return -1;
    }
    int count = Math.min(length, frame.size() - used);
    frame.substring(used, used + count).copyTo(buffer, offset);
    used += count;
    return count;
  }

  @Override
  public int available() {
    return closed || failure != null || frame == null ? 0 : frame.size() - used;
  }

  private boolean fill(int wanted) throws IOException {
    if (failure == null && (closed || !inStep)) {
      failure = new IOException("Tiercel cannot " + work + ": the stream is closed");
    }
    if (failure == null && frame != null && used == frame.size()) {
      try {
        advance(wanted);
      } catch (InterruptedException e) {
        Thread.currentThread().interrupt();
        failure = new InterruptedIOException(Failures.describe(work, e));
      } catch (StatusException | IOException | RuntimeException e) {
        failure = new IOException(Failures.describe(work, e), e);
      }
    }
    if (failure != null) {
      throw failure;
    }
    return frame != null;
  }

  private void advance(int wanted) throws StatusException, IOException, InterruptedException {
    inStep = false;
    try {
      frame = new Retry(sidecar, patience).run(() -> nextOrCancel(wanted));
    } catch (InterruptedException e) {
      // An interrupt between reads never reaches the call.
      source.cancel();
      throw e;
    }
    used = 0;
    inStep = true;
  }

  private ByteString nextOrCancel(int wanted) throws StatusException, InterruptedException {
    try {
      return source.next(wanted);
    } catch (StatusException | InterruptedException | RuntimeException e) {
      source.cancel();
      throw e;
    }
  }

  @Override
  public void close() {
    // Once the source is finished, it may be another stream's.
    if (!closed && inStep) {
      source.finish(available());
    } else if (!closed) {
      source.cancel();
    }
    closed = true;
  }
}
