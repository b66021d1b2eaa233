package tiercel.kafka;

import io.grpc.StatusException;
import java.io.IOException;
import java.time.Duration;
import java.util.concurrent.ThreadLocalRandom;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** Repeats work after transient failures, until it has gone too long without progress. */
final class Retry {
  /** One try. */
  interface Attempt<T> {
    T run() throws StatusException, IOException, InterruptedException;
  }

  private static final Logger LOG = LoggerFactory.getLogger(Retry.class);
  private static final long FIRST_PAUSE_MS = 50;
  private static final long LONGEST_PAUSE_MS = 1000;

  private final String work;
  private final Duration timeout;
  private long progressAt = System.nanoTime();
  private long furthest;

  Retry(String work, Duration timeout) {
    this.work = work;
    this.timeout = timeout;
  }

  /** Notes how far an attempt has come. Only passing every earlier attempt counts as progress. */
  void reached(long position) {
    if (position > furthest) {
      furthest = position;
      progressAt = System.nanoTime();
    }
  }

  <T> T run(Attempt<T> attempt) throws StatusException, IOException, InterruptedException {
    for (long pause = FIRST_PAUSE_MS; ; pause = Math.min(2 * pause, LONGEST_PAUSE_MS)) {
      if (Thread.interrupted()) {
        throw new InterruptedException();
      }
      try {
        return attempt.run();
      } catch (StatusException e) {
        long left = timeout.minusNanos(System.nanoTime() - progressAt).toMillis();
        if (left <= 0 || !Failures.isTransient(e.getStatus())) {
          throw e;
        }
        // Without this line, a copy would be retried for minutes before the log showed anything.
        if (pause == FIRST_PAUSE_MS) {
          LOG.warn("Tiercel will try again to {}: {}", work, Failures.cause(e));
        }
        Thread.sleep(Math.min(left, ThreadLocalRandom.current().nextLong(pause / 2, pause)));
      }
    }
  }
}
