package tiercel.kafka;

import io.grpc.Status;
import io.grpc.StatusException;
import java.io.IOException;
import java.time.Duration;

/** What failures mean, and how they are put to the operator. */
final class Failures {
  private Failures() {}

  /** Says whether the store was away, or the sidecar stopped or died under the call. */
  static boolean isTransient(Status status) {
    return switch (status.getCode()) {
      case UNAVAILABLE, CANCELLED, ABORTED -> true;
      case UNKNOWN, INTERNAL ->
          status.getCause() instanceof IOException
              || String.valueOf(status.getDescription()).contains("end-of-stream mid-frame");
      default -> false;
    };
  }

  /** A reply that breaks the API's promises. */
  static StatusException broken(String how) {
    return Status.INTERNAL.withDescription("bad reply: " + how).asException();
  }

  static StatusException noProgress(Duration timeout) {
    return Status.DEADLINE_EXCEEDED
        .withDescription("no progress for " + timeout.toMillis() + " ms")
        .asException();
  }

  static StatusException tooLarge(long size) {
    return Status.FAILED_PRECONDITION
        .withDescription(
            "the segment has %d bytes, too large for Kafka, whose limit is %d"
                .formatted(size, Integer.MAX_VALUE))
        .asException();
  }

  /** Puts the cause in the message, since Kafka often logs no more than that. */
  static String describe(String work, Exception e) {
    String cause;
    if (e instanceof InterruptedException) {
      cause = "interrupted";
    } else if (e instanceof StatusException) {
      cause = e.getMessage() + (e.getCause() == null ? "" : " (" + e.getCause() + ")");
    } else {
      cause = e.toString();
    }
    return "Tiercel cannot " + work + ": " + cause;
  }
}
