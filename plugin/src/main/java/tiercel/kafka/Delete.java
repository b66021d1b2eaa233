package tiercel.kafka;

import io.grpc.StatusException;
import java.time.Duration;
import tiercel.v1.DeleteSegmentRequest;
import tiercel.v1.GetSegmentRequest;
import tiercel.v1.RemoteLogSegmentId;
import tiercel.v1.RemoteLogSegmentState;
import tiercel.v1.SegmentServiceGrpc;

/**
 * The delete of one segment. It waits until the sidecar has recorded the delete on its disk, after
 * which the sidecar finishes it whatever happens. The sidecar's reply also waits for the store, and
 * over a topic's thousands of segments that would hold the broker's metadata thread for minutes.
 */
record Delete(Sidecar sidecar, Duration timeout, RemoteLogSegmentId id) {
  private static final Duration FIRST_CHECK = Duration.ofMillis(5);

  Void run() throws StatusException, InterruptedException {
    sidecar.refuseDefaultStore(timeout, "the segment would stay in the real one");
    try (var call = sidecar.start(SegmentServiceGrpc.getDeleteSegmentMethod(), timeout)) {
      call.sendOnly(DeleteSegmentRequest.newBuilder().setSegmentId(id).build());
      long deadline = System.nanoTime() + timeout.toNanos();
      for (Duration pause = FIRST_CHECK; !call.endsWithin(pause); ) {
        if (System.nanoTime() - deadline > 0) {
          throw call.timedOut();
        }
        if (isRecorded(pause)) {
          return null;
        }
        pause = Duration.ofNanos(Math.min(2 * pause.toNanos(), deadline - System.nanoTime()));
      }
      call.receiveOnly();
      return null;
    }
  }

  /** False also if the sidecar does not say in time: the delete's own reply then decides. */
  private boolean isRecorded(Duration wait) throws StatusException, InterruptedException {
    try (var call = sidecar.start(SegmentServiceGrpc.getGetSegmentMethod(), timeout)) {
      call.sendOnly(GetSegmentRequest.newBuilder().setSegmentId(id).build());
      return call.endsWithin(wait)
          && call.succeeded()
          && call.receiveOnly().getMetadata().getState()
              == RemoteLogSegmentState.REMOTE_LOG_SEGMENT_STATE_DELETE_SEGMENT_STARTED;
    }
  }
}
