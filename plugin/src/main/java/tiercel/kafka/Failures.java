package tiercel.kafka;

import io.grpc.Status;
import io.grpc.StatusException;
import java.io.IOException;
import java.time.Duration;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Classifies failures, and words them for the broker's log. */
final class Failures {
  private static final Logger LOG = LoggerFactory.getLogger(Failures.class);

  private Failures() {}

  /** Says whether the store or the sidecar was unreachable, or stopped during the call. */
  static boolean isTransient(Status status) {
    return switch (status.getCode()) {
      case UNAVAILABLE, CANCELLED, ABORTED -> true;
      case UNKNOWN, INTERNAL ->
          status.getCause() instanceof IOException
              || String.valueOf(status.getDescription()).contains("end-of-stream mid-frame");
      default -> false;
    };
  }

  /** Returns the failure for a reply that the API does not allow. */
  static StatusException badReply(String how) {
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

  /** Logs a failure, because Kafka drops some without a word, and returns the message. */
  static String report(String work, Throwable failure) {
    String message = describe(work, failure);
    if (failure instanceof RuntimeException || failure instanceof Error) {
      LOG.error(message, failure);
    } else {
      LOG.warn(message);
    }
    return message;
  }

  /** Puts the cause in the message, since Kafka often logs no more than that. */
  static String describe(String work, Throwable failure) {
    return "Tiercel cannot " + work + ": " + cause(failure);
  }

  static String cause(Throwable failure) {
    if (failure instanceof InterruptedException) {
      return "interrupted";
    }
    if (failure instanceof StatusException) {
      String reason = failure.getCause() == null ? "" : " (" + failure.getCause() + ")";
      return (failure.getMessage() + reason).replace("\n", "; ");
    }
    return failure.toString();
  }
}
