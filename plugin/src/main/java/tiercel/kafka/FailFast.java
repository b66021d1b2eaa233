package tiercel.kafka;

import io.grpc.Status;
import io.grpc.StatusException;
import java.io.IOException;
import java.time.Duration;

/**
 * The policy for calls on a thread that the rest of the broker needs. It does not wait for a
 * sidecar that is down, and waits only briefly for one that hangs.
 *
 * <p>It is also a circuit breaker. After a call has waited in vain, further calls fail at once for
 * twice as long as it waited. So a topic of a thousand partitions does not wait a thousand times.
 */
final class FailFast implements RetryPolicy {
  /** Long enough to replace a connection that has gone stale. */
  private static final Duration RETRY_FOR = Duration.ofMillis(250);

  /** Longer than the 3 seconds for which a sidecar may wait for its store during a delete. */
  private static final Duration LONGEST_TIMEOUT = Duration.ofSeconds(5);

  private record Outage(StatusException failure, long untilNanos) {}

  private final Duration timeout;
  private volatile Outage outage;

  FailFast(Duration requestTimeout) {
    timeout = requestTimeout.compareTo(LONGEST_TIMEOUT) < 0 ? requestTimeout : LONGEST_TIMEOUT;
  }

  @Override
  public Duration timeout() {
    return timeout;
  }

  @Override
  public <T> T run(String work, Retry.Attempt<T> attempt)
      throws StatusException, IOException, InterruptedException {
    long began = System.nanoTime();
    Outage last = outage;
    if (last != null && began - last.untilNanos() < 0) {
      throw last.failure()
          .getStatus()
          .augmentDescription("not tried, because an earlier call has just failed in this way")
          .asException();
    }
    try {
      return new Retry(work, RETRY_FOR).run(attempt);
    } catch (StatusException e) {
      Status status = e.getStatus();
      if (Failures.isTransient(status) || status.getCode() == Status.Code.DEADLINE_EXCEEDED) {
        long now = System.nanoTime();
        outage = new Outage(e, now + 2 * (now - began));
      }
      throw e;
    }
  }
}
