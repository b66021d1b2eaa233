package tiercel.kafka;

import com.google.protobuf.ByteString;
import io.grpc.Status;
import io.grpc.StatusException;
import java.time.Duration;
import tiercel.v1.ReadSegmentRequest;
import tiercel.v1.ReadSegmentResponse;
import tiercel.v1.RemoteLogSegmentId;
import tiercel.v1.SegmentServiceGrpc;

/**
 * A byte range of a segment, over as many calls as it takes. Kafka opens the rest of the segment
 * for every fetch and reads little of it, so each call asks for as much as has been read so far.
 */
final class SegmentFrames implements FrameStream.Source {
  /** A consumer's default fetch, and the batches that the broker skips to reach its start. */
  static final long FIRST_CALL_BYTES = (1 << 20) + (128 << 10);

  static final long LARGEST_CALL_BYTES = 64 << 20;

  private final Sidecar sidecar;
  private final Duration timeout;
  private final RemoteLogSegmentId id;
  private final long size;
  private final long start;
  private final long end;
  private long position;

  private Call<ReadSegmentRequest, ReadSegmentResponse> call;
  private long callStart;
  private long callEnd;
  private boolean sawLastFrame;

  /** The range is from start to just before end, in a segment that Kafka says has that size. */
  SegmentFrames(
      Sidecar sidecar, Duration timeout, RemoteLogSegmentId id, long size, long start, long end) {
    this.sidecar = sidecar;
    this.timeout = timeout;
    this.id = id;
    this.size = size;
    this.start = start;
    this.end = end;
    this.position = start;
  }

  @Override
  public ByteString next(int wanted) throws StatusException, InterruptedException {
    while (call != null || position < end) {
      if (call == null) {
        startCall(wanted);
      }
      ReadSegmentResponse reply = call.receive();
      if (reply == null) {
        if (!sawLastFrame || position == callStart) {
          throw Failures.broken("the read stopped at position " + position + " of " + size);
        }
        call = null;
        continue;
      }
      check(reply);
      position += reply.getData().size();
      sawLastFrame = reply.hasNextPosition();
      if (!reply.getData().isEmpty()) {
        return reply.getData();
      }
    }
    return null;
  }

  private void startCall(int wanted) throws StatusException {
    long length = Math.max(FIRST_CALL_BYTES, Math.max(wanted, position - start));
    callStart = position;
    callEnd = Math.min(end, position + Math.min(length, LARGEST_CALL_BYTES));
    sawLastFrame = false;
    call = sidecar.start(SegmentServiceGrpc.getReadSegmentMethod(), timeout);
    call.sendOnly(
        ReadSegmentRequest.newBuilder()
            .setSegmentId(id)
            .setStartPosition(callStart)
            .setLength(callEnd - callStart)
            .build());
  }

  private void check(ReadSegmentResponse reply) throws StatusException {
    if (reply.getSegmentSizeInBytes() > Integer.MAX_VALUE) {
      throw Failures.tooLarge(reply.getSegmentSizeInBytes());
    }
    if (reply.hasSegmentSizeInBytes() && reply.getSegmentSizeInBytes() != size) {
      throw Status.DATA_LOSS
          .withDescription(
              "the stored segment has "
                  + reply.getSegmentSizeInBytes()
                  + " bytes, and Kafka recorded "
                  + size)
          .asException();
    }
    long after = position + reply.getData().size();
    if (after > callEnd) {
      throw Failures.broken("data up to position " + after + ", asked up to " + callEnd);
    }
    if (reply.hasNextPosition() && reply.getNextPosition() != after) {
      throw Failures.broken(
          "data up to position " + after + ", but next_position is " + reply.getNextPosition());
    }
  }

  @Override
  public void cancel() {
    if (call != null) {
      call.close();
      call = null;
    }
  }
}
