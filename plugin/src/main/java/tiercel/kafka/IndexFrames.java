package tiercel.kafka;

import com.google.protobuf.ByteString;
import io.grpc.StatusException;
import java.time.Duration;
import tiercel.v1.ReadIndexRequest;
import tiercel.v1.ReadIndexResponse;
import tiercel.v1.SegmentServiceGrpc;

/** A whole index. A repeated call starts from the beginning, so what was delivered is skipped. */
final class IndexFrames implements FrameStream.Source {
  private final Sidecar sidecar;
  private final Duration timeout;
  private final ReadIndexRequest request;
  private Call<ReadIndexRequest, ReadIndexResponse> call;
  private long received;
  private long delivered;

  IndexFrames(Sidecar sidecar, Duration timeout, ReadIndexRequest request) {
    this.sidecar = sidecar;
    this.timeout = timeout;
    this.request = request;
  }

  @Override
  public ByteString next(int wanted) throws StatusException, InterruptedException {
    if (call == null) {
      received = 0;
      call = sidecar.start(SegmentServiceGrpc.getReadIndexMethod(), timeout);
      call.sendOnly(request);
    }
    for (var reply = call.receive(); reply != null; reply = call.receive()) {
      ByteString data = reply.getData();
      received += data.size();
      if (received > delivered) {
        int fresh = Math.toIntExact(received - delivered);
        delivered = received;
        return data.substring(data.size() - fresh);
      }
    }
    if (received < delivered) {
      throw Failures.badReply("the index shrank from " + delivered + " bytes to " + received);
    }
    return null;
  }

  @Override
  public void cancel() {
    if (call != null) {
      call.close();
      call = null;
    }
  }
}
