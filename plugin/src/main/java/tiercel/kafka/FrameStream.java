package tiercel.kafka;

import com.google.protobuf.ByteString;
import io.grpc.StatusException;
import java.io.IOException;
import java.io.InputStream;
import java.io.InterruptedIOException;
import java.util.Objects;

/**
 * A stream over the sidecar's replies, each of which carries one frame of data. Kafka takes the end
 * of a stream for the end of the data and would skip the rest, so a stream that has failed or been
 * closed throws from then on.
 */
final class FrameStream extends InputStream {
  /** Where frames come from. After a failure and a cancel, next goes on from the same byte. */
  interface Source {
    /** Returns a frame that is not empty, or null at the end. The reader wants that many bytes. */
    ByteString next(int wanted) throws StatusException, InterruptedException;

    /** Ends the call in flight, if there is one. */
    void cancel();

    /** Called when the reader closes without a failure, leaving that many bytes of its frame. */
    default void finish(int unread) {
      cancel();
    }
  }

  private final RetryPolicy policy;
  private final String work;
  private final Source source;

  /** Null at the end. */
  private ByteString frame = ByteString.EMPTY;

  private int used;
  private IOException failure;
  private boolean closed;

  /** False after anything was thrown, even an Error, since a frame may have gone missing. */
  private boolean intact = true;

  private FrameStream(RetryPolicy policy, String work, Source source) {
    this.policy = policy;
    this.work = work;
    this.source = source;
  }

  /** Waits for the first frame, because only the opening call can tell Kafka "not found". */
  static InputStream open(RetryPolicy policy, String work, Source source)
      throws StatusException, IOException, InterruptedException {
    FrameStream stream = new FrameStream(policy, work, source);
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
    if (failure == null && (closed || !intact)) {
      failure = new IOException(Failures.report(work, new IOException("the stream is closed")));
    }
    if (failure == null && frame != null && used == frame.size()) {
      try {
        advance(wanted);
      } catch (InterruptedException e) {
        Thread.currentThread().interrupt();
        failure = new InterruptedIOException(Failures.report(work, e));
      } catch (StatusException | IOException | RuntimeException | Error e) {
        failure = new IOException(Failures.report(work, e), e);
      }
    }
    if (failure != null) {
      throw failure;
    }
    return frame != null;
  }

  private void advance(int wanted) throws StatusException, IOException, InterruptedException {
    intact = false;
    try {
      frame = policy.run(work, () -> nextOrCancel(wanted));
    } catch (InterruptedException | StatusException e) {
      // The policy may fail without making an attempt, which would leave the call open.
      source.cancel();
      throw e;
    }
    used = 0;
    intact = true;
  }

  private ByteString nextOrCancel(int wanted) throws StatusException, InterruptedException {
    try {
      return source.next(wanted);
    } catch (StatusException | InterruptedException | RuntimeException | Error e) {
      source.cancel();
      throw e;
    }
  }

  @Override
  public void close() {
    // A finished source may be resumed by another stream, so a second close must not touch it.
    if (!closed && intact) {
      source.finish(available());
    } else if (!closed) {
      source.cancel();
    }
    closed = true;
  }
}
