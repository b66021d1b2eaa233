package tiercel.kafka;

import com.google.protobuf.ByteString;
import io.grpc.Status;
import io.grpc.StatusException;
import java.time.Duration;
import java.util.ArrayDeque;
import java.util.Deque;
import tiercel.v1.ReadSegmentRequest;
import tiercel.v1.ReadSegmentResponse;
import tiercel.v1.RemoteLogSegmentId;

/**
 * A byte range of a segment, over as many calls as it takes. Kafka opens the rest of the segment
 * for every fetch and reads little of it, so each call asks for as much as has been read so far.
 * The next fetch starts a little before where this one stopped, and may {@link #resume} it.
 */
final class SegmentFrames implements FrameStream.Source {
  /** A consumer's default fetch, and the batches that the broker skips to reach its start. */
  static final long FIRST_CALL_BYTES = (1 << 20) + (128 << 10);

  /** The most that a call reads ahead. It fits gRPC's window, so the sidecar never has to wait. */
  static final long MAX_AHEAD_BYTES = Sidecar.WINDOW_BYTES - (64 << 10);

  private static final long LARGEST_CALL_BYTES = 64 << 20;

  /**
   * How much received data is kept: the frame in use, and what the next fetch reads again, which is
   * the batch that was cut short and the one before it.
   */
  private static final int RECENT_BYTES = 2 << 20;

  /** A resumed read starts another call when less than this has been requested ahead. */
  private static final long LOW_WATER_BYTES = 2 << 20;

  /** About the most memory that a paused read holds between fetches. */
  static final long HELD_BYTES = RECENT_BYTES + LOW_WATER_BYTES + Sidecar.WINDOW_BYTES;

  /**
   * What is read: the bytes before end, in a segment that Kafka says has that size, with a timeout
   * for each reply. A read is resumed only for an equal range.
   */
  record Range(RemoteLogSegmentId id, long size, long end, Duration timeout) {}

  private record Request(
      Call<ReadSegmentRequest, ReadSegmentResponse> call, long start, long end) {}

  private final Sidecar sidecar;
  private final PausedReads paused;
  private final Range range;
  private final long start;
  private final Deque<Request> requests = new ArrayDeque<>();

  /** The position after the last byte received. That byte is also the last one in recent. */
  private long position;

  private ByteString recent = ByteString.EMPTY;

  /** How many bytes at the end of recent must be delivered again after a resume. */
  private int repeat;

  private boolean resumed;
  private boolean sawLastFrame;

  SegmentFrames(Sidecar sidecar, PausedReads paused, Range range, long start) {
    this.sidecar = sidecar;
    this.paused = paused;
    this.range = range;
    this.start = start;
    this.position = start;
  }

  /** Moves this read back to a position. It returns false if the data there is no longer kept. */
  boolean resume(Range wanted, long from) {
    if (!range.equals(wanted) || from > position || from < position - recent.size()) {
      return false;
    }
    repeat = Math.toIntExact(position - from);
    resumed = true;
    return true;
  }

  boolean wasResumed() {
    return resumed;
  }

  @Override
  public ByteString next(int wanted) throws StatusException, InterruptedException {
    if (repeat > 0) {
      ByteString again = recent.substring(recent.size() - repeat);
      repeat = 0;
      return again;
    }
    while (!requests.isEmpty() || position < range.end()) {
      if (requests.isEmpty()) {
        request(position, wanted);
      }
      ByteString data = receive(requests.getFirst());
      if (!data.isEmpty()) {
        position += data.size();
        recent = recent.concat(data);
        recent = recent.substring(Math.max(0, recent.size() - RECENT_BYTES));
        return data;
      }
    }
    return null;
  }

  private ByteString receive(Request request) throws StatusException, InterruptedException {
    ReadSegmentResponse reply = request.call().receive();
    if (reply != null) {
      check(reply, request.end());
      sawLastFrame = reply.hasNextPosition();
      return reply.getData();
    }
    if (!sawLastFrame || position == request.start()) {
      throw Failures.badReply("the read stopped at position " + position + " of " + range.size());
    }
    requests.removeFirst();
    sawLastFrame = false;
    if (position < request.end()) {
      // The sidecar's fetch.max.bytes cut this call short, so the calls after it start too late.
      cancel();
    }
    return ByteString.EMPTY;
  }

  private void request(long from, int wanted) throws StatusException {
    long ahead = Math.max(FIRST_CALL_BYTES, Math.min(from - start, MAX_AHEAD_BYTES));
    long length =
        Math.min(Math.max(ahead, Math.min(wanted, LARGEST_CALL_BYTES)), range.end() - from);
    var call = sidecar.start(ReplyParser.READ_SEGMENT, range.timeout());
    requests.add(new Request(call, from, from + length));
    call.sendOnly(
        ReadSegmentRequest.newBuilder()
            .setSegmentId(range.id())
            .setStartPosition(from)
            .setLength(length)
            .build());
  }

  private void check(ReadSegmentResponse reply, long end) throws StatusException {
    if (reply.getSegmentSizeInBytes() > Integer.MAX_VALUE) {
      throw Failures.tooLarge(reply.getSegmentSizeInBytes());
    }
    if (reply.hasSegmentSizeInBytes() && reply.getSegmentSizeInBytes() != range.size()) {
      throw Status.DATA_LOSS
          .withDescription(
              "the stored segment has "
                  + reply.getSegmentSizeInBytes()
                  + " bytes, and Kafka recorded "
                  + range.size())
          .asException();
    }
    long after = position + reply.getData().size();
    if (after > end) {
      throw Failures.badReply("data up to position " + after + ", asked up to " + end);
    }
    if (reply.hasNextPosition() && reply.getNextPosition() != after) {
      throw Failures.badReply(
          "data up to position " + after + ", but next_position is " + reply.getNextPosition());
    }
  }

  /** Pauses the read. If it has been resumed before, it first asks for the next fetch's data. */
  @Override
  public void finish(int unread) {
    long asked = requests.isEmpty() ? position : requests.getLast().end();
    boolean exhausted = position == range.end() && unread == 0;
    if (exhausted || asked - position > LOW_WATER_BYTES + MAX_AHEAD_BYTES) {
      cancel();
      return;
    }
    try {
      if (resumed && asked < range.end() && asked - position < LOW_WATER_BYTES) {
        request(asked, 0);
      }
      paused.add(this);
    } catch (StatusException closed) {
      cancel();
    }
  }

  @Override
  public void cancel() {
    requests.forEach(request -> request.call().close());
    requests.clear();
    sawLastFrame = false;
  }
}
