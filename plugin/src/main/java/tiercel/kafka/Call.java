package tiercel.kafka;

import io.grpc.ClientCall;
import io.grpc.Metadata;
import io.grpc.Status;
import io.grpc.StatusException;
import java.time.Duration;
import java.util.concurrent.BlockingQueue;
import java.util.concurrent.LinkedBlockingQueue;
import java.util.concurrent.Semaphore;
import java.util.concurrent.TimeUnit;

/**
 * One gRPC call, driven by one thread, in which each step has a timeout. Closing cancels it.
 *
 * <p>gRPC's blocking stubs run callbacks on the caller's thread, so a stream that is abandoned, as
 * Kafka abandons nearly all, would leave its buffers unreleased. Here they run on the I/O thread.
 */
final class Call<Q, R> implements AutoCloseable {
  /** A reply, or else the end of the call. */
  private record Event<R>(R reply, Status end) {}

  /** Decoding these at once overlaps the caller's work, and lets Netty reuse its buffers. */
  private static final int REPLIES_AHEAD = 5;

  private final ClientCall<Q, R> call;
  private final Duration timeout;
  private final Runnable onSilence;
  private final BlockingQueue<Event<R>> events = new LinkedBlockingQueue<>();
  private final Semaphore writable = new Semaphore(0);
  private volatile boolean ended;
  private boolean cancelled;
  private Status end;

  Call(ClientCall<Q, R> call, Duration timeout, Runnable onSilence) {
    this.call = call;
    this.timeout = timeout;
    this.onSilence = onSilence;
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
            ended = true;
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
    while (!ended && !call.isReady()) {
      if (!writable.tryAcquire(timeout.toNanos(), TimeUnit.NANOSECONDS)) {
        throw silence();
      }
    }
    if (ended) {
      return false;
    }
    call.sendMessage(request);
    return true;
  }

  void finishSending() {
    call.halfClose();
  }

  /** Returns the next reply, or null once the call has succeeded. */
  R receive() throws StatusException, InterruptedException {
    if (end == null) {
      Event<R> event = events.poll(timeout.toNanos(), TimeUnit.NANOSECONDS);
      if (event == null) {
        throw silence();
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
      throw Failures.broken("expected exactly one reply");
    }
    return reply;
  }

  private StatusException silence() {
    onSilence.run();
    return Failures.noProgress(timeout);
  }

  @Override
  public void close() {
    if (!ended && !cancelled) {
      cancelled = true;
      call.cancel("closed by the broker", null);
    }
  }
}
