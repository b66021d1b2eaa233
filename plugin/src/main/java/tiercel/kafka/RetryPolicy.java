package tiercel.kafka;

import io.grpc.StatusException;
import java.io.IOException;
import java.time.Duration;

/** Decides how long a read or a delete waits for the sidecar, and for how long it is repeated. */
interface RetryPolicy {
  /** How long an attempt may wait for each reply. */
  Duration timeout();

  /** Runs the attempt until it succeeds or the policy gives up. Work describes it for the log. */
  <T> T run(String work, Retry.Attempt<T> attempt)
      throws StatusException, IOException, InterruptedException;

  /** Returns a policy that waits for a sidecar that is restarting, for as long as the timeout. */
  static RetryPolicy until(Duration timeout) {
    return new RetryPolicy() {
      @Override
      public Duration timeout() {
        return timeout;
      }

      @Override
      public <T> T run(String work, Retry.Attempt<T> attempt)
          throws StatusException, IOException, InterruptedException {
        return new Retry(work, timeout).run(attempt);
      }
    };
  }
}
