package tiercel.kafka;

import java.time.Duration;
import java.util.ArrayList;
import java.util.List;
import java.util.concurrent.Future;
import java.util.concurrent.ScheduledExecutorService;
import java.util.concurrent.TimeUnit;

/** Reads that Kafka has closed, kept briefly in case its next fetch continues one of them. */
final class PausedReads implements AutoCloseable {
  /** A consumer that takes longer than this between fetches gains nothing from reading ahead. */
  private static final Duration LIFETIME = Duration.ofSeconds(2);

  private static final class Entry {
    SegmentFrames read;
    Future<?> expiry;
  }

  private final ScheduledExecutorService timer;
  private final List<Entry> entries = new ArrayList<>();
  private long capacity;

  PausedReads(ScheduledExecutorService timer, long bytes) {
    this.timer = timer;
    this.capacity = bytes / SegmentFrames.HELD_BYTES;
  }

  /** Returns a read that goes on from the position, or null. */
  synchronized SegmentFrames resume(SegmentFrames.Range range, long position) {
    for (Entry entry : entries) {
      if (entry.read.resume(range, position)) {
        remove(entry);
        return entry.read;
      }
    }
    return null;
  }

  /**
   * Keeps a read, or cancels it if there is no room. A read that has been resumed belongs to a
   * consumer that is replaying, so it may evict one that has not.
   */
  synchronized void add(SegmentFrames read) {
    if (entries.size() >= capacity && read.wasResumed()) {
      entries.stream().filter(entry -> !entry.read.wasResumed()).findFirst().ifPresent(this::drop);
    }
    if (entries.size() >= capacity) {
      read.cancel();
      return;
    }
    Entry entry = new Entry();
    entry.read = read;
    entry.expiry = timer.schedule(() -> drop(entry), LIFETIME.toNanos(), TimeUnit.NANOSECONDS);
    entries.add(entry);
  }

  private boolean remove(Entry entry) {
    entry.expiry.cancel(false);
    return entries.remove(entry);
  }

  private synchronized void drop(Entry entry) {
    if (remove(entry)) {
      entry.read.cancel();
    }
  }

  /** Call it before the timer stops. */
  @Override
  public synchronized void close() {
    capacity = 0;
    List.copyOf(entries).forEach(this::drop);
  }
}
