package tiercel.kafka;

import io.grpc.StatusException;
import java.io.IOException;
import java.time.Duration;
import java.util.concurrent.ThreadLocalRandom;

/** Repeats work through a restart of the sidecar, until it has gone too long without progress. */
final class Retry {
  /** One try. */
  interface Attempt<T> {
    T run() throws StatusException, IOException, InterruptedException;
  }

  private static final long FIRST_PAUSE_MS = 50;
  private static final long LONGEST_PAUSE_MS = 1000;

  private final Sidecar sidecar;
  private final Duration patience;
  private long progressAt = System.nanoTime();
  private long furthest;

  Retry(Sidecar sidecar, Duration patience) {
    this.sidecar = sidecar;
    this.patience = patience;
  }

  /** Notes how far an attempt has come. Ground that an earlier one covered is no progress. */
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
        long left = patience.minusNanos(System.nanoTime() - progressAt).toMillis();
        if (left <= 0 || !Failures.isTransient(e.getStatus())) {
          throw e;
        }
        Thread.sleep(Math.min(left, ThreadLocalRandom.current().nextLong(pause / 2, pause)));
        sidecar.reconnect();
      }
    }
  }
}
