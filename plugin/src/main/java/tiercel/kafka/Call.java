package tiercel.kafka;

import io.grpc.ClientCall;
import io.grpc.Metadata;
import io.grpc.Status;
import io.grpc.StatusException;
import java.time.Duration;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.CountDownLatch;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;

/**
 * One gRPC call, driven by one thread, in which each step has a timeout. Closing cancels it.
 *
 * <p>gRPC's blocking stubs run callbacks on the caller's thread, so an abandoned stream would never
 * release its buffers, and Kafka abandons nearly every stream. Here callbacks run on the I/O
 * thread.
 */
final class Call<Q, R> implements AutoCloseable {
  /** A reply, or else the end of the call. */
  private record Event<R>(R reply, Status end) {}

  /** This many replies are decoded while the caller works, which frees Netty's buffers early. */
  private static final int REPLIES_AHEAD = 5;

  private final ClientCall<Q, R> call;
  private final Duration timeout;
  private final Runnable onTimeout;
  private final BlockingQueue<Event<R>> events = new LinkedBlockingQueue<>();
  private final Semaphore writable = new Semaphore(0);
  private final CountDownLatch ended = new CountDownLatch(1);
  private volatile boolean succeeded;
  private boolean cancelled;
  private Status end;

  Call(ClientCall<Q, R> call, Duration timeout, Runnable onTimeout) {
    this.call = call;
    this.timeout = timeout;
    this.onTimeout = onTimeout;
    call.start(
        new ClientCall.Listener<>() {
          @Override
          public void onMessage(R reply) {
            events.add(new Event<>(reply, null));
          }

          @Override
          public void onReady() {
            writable.release();
          }

          @Override
          public void onClose(Status status, Metadata trailers) {
            events.add(new Event<>(null, status));
            succeeded = status.isOk();
            ended.countDown();
            writable.release();
          }
        },
        new Metadata());
    call.request(REPLIES_AHEAD);
  }

  /** Sends the call's one request. */
  Call<Q, R> sendOnly(Q request) {
    call.sendMessage(request);
    call.halfClose();
    return this;
  }

  /** Sends a request once there is room. False means that the call has ended: receive says how. */
  boolean send(Q request) throws StatusException, InterruptedException {
    while (!hasEnded() && !call.isReady()) {
      if (!writable.tryAcquire(timeout.toNanos(), TimeUnit.NANOSECONDS)) {
        throw timedOut();
      }
    }
    if (hasEnded()) {
      return false;
    }
    call.sendMessage(request);
    return true;
  }

  void finishSending() {
    call.halfClose();
  }

  /** Waits for the end of a call that has few replies, and says whether it came. */
  boolean endsWithin(Duration wait) throws InterruptedException {
    return ended.await(wait.toNanos(), TimeUnit.NANOSECONDS);
  }

  boolean succeeded() {
    return succeeded;
  }

  private boolean hasEnded() {
    return ended.getCount() == 0;
  }

  /** Returns the next reply, or null once the call has succeeded. */
  R receive() throws StatusException, InterruptedException {
    if (end == null) {
      Event<R> event = events.poll(timeout.toNanos(), TimeUnit.NANOSECONDS);
      if (event == null) {
        throw timedOut();
      }
      if (event.reply() != null) {
        call.request(1);
        return event.reply();
      }
      end = event.end();
    }
    if (!end.isOk()) {
      throw end.asException();
    }
    return null;
  }

  /** Returns the one reply of a call that succeeds. */
  R receiveOnly() throws StatusException, InterruptedException {
    R reply = receive();
    if (reply == null || receive() != null) {
      throw Failures.badReply("expected exactly one reply");
    }
    return reply;
  }

  /** Notes that the sidecar has not answered in time, and returns the failure to throw. */
  StatusException timedOut() {
    onTimeout.run();
    return Failures.noProgress(timeout);
  }

  @Override
  public void close() {
    if (!hasEnded() && !cancelled) {
      cancelled = true;
      call.cancel("closed by the broker", null);
    }
  }
}
