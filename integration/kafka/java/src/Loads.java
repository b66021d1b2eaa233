import java.nio.ByteBuffer;
import java.time.Duration;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Random;
import java.util.concurrent.TimeoutException;
import java.util.concurrent.atomic.AtomicReference;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.Callback;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.ByteBufferDeserializer;

/** The benchmarks' work for Kafka's clients. Each load prints nanoseconds. */
final class Loads {
  private static final Duration TIMEOUT = Duration.ofMinutes(3);
  private static final byte[] VALUE = new byte[1000];

  static {
    new Random(1).nextBytes(VALUE);
  }

  private Loads() {}

  /** Sends records with no key as fast as it can, and fails unless all are acknowledged. */
  static void flood(String topic, int count, Map<String, String> settings) throws Exception {
    var failure = new AtomicReference<Exception>();
    Callback check =
        (metadata, e) -> {
          if (e != null) {
            failure.set(e);
          }
        };
    try (var producer = producer(settings)) {
      producer.partitionsFor(topic);
      long began = System.nanoTime();
      for (int i = 0; i < count; i++) {
        producer.send(new ProducerRecord<>(topic, VALUE), check);
      }
      producer.flush();
      System.out.println(System.nanoTime() - began);
    }
    if (failure.get() != null) {
      throw failure.get();
    }
  }

  /** Reads the first records of partition 0, and fails if an offset is out of place. */
  static void drain(String topic, int count, Map<String, String> settings) throws TimeoutException {
    try (var consumer = consumer(topic, settings)) {
      consumer.seek(new TopicPartition(topic, 0), 0);
      consumer.endOffsets(consumer.assignment(), TIMEOUT);
      long began = System.nanoTime();
      for (long next = 0; next < count; ) {
        if (System.nanoTime() - began > TIMEOUT.toNanos()) {
          throw new TimeoutException("stuck at " + next + " of " + count);
        }
        for (var record : consumer.poll(Duration.ofMillis(200))) {
          if (record.offset() != next++) {
            throw new IllegalStateException("offset " + record.offset() + " is out of place");
          }
        }
      }
      System.out.println(System.nanoTime() - began);
    }
  }

  /** Sends one record at a time to a waiting consumer, and prints the median and the p99. */
  static void relay(String topic, int count, Map<String, String> settings) throws Exception {
    long[] took = new long[count];
    var consuming = Map.of("bootstrap.servers", settings.get("bootstrap.servers"));
    try (var producer = producer(settings);
        var consumer = consumer(topic, consuming)) {
      consumer.seekToEnd(consumer.assignment());
      consumer.position(new TopicPartition(topic, 0), TIMEOUT);
      // The first record pays for the connections.
      for (int i = -1; i < count; i++) {
        long began = System.nanoTime();
        var sent = producer.send(new ProducerRecord<>(topic, 0, null, VALUE));
        int received = consumer.poll(TIMEOUT).count();
        took[Math.max(i, 0)] = System.nanoTime() - began;
        sent.get();
        if (received != 1) {
          throw new IllegalStateException("sent one record, and received " + received);
        }
      }
    }
    Arrays.sort(took);
    System.out.println(took[count / 2] + " " + took[count * 99 / 100]);
  }

  private static KafkaProducer<byte[], byte[]> producer(Map<String, String> settings) {
    return new KafkaProducer<>(
        config(settings), new ByteArraySerializer(), new ByteArraySerializer());
  }

  private static KafkaConsumer<ByteBuffer, ByteBuffer> consumer(
      String topic, Map<String, String> settings) {
    var config = config(settings);
    config.put("auto.offset.reset", "none");
    var consumer =
        new KafkaConsumer<>(config, new ByteBufferDeserializer(), new ByteBufferDeserializer());
    consumer.assign(List.of(new TopicPartition(topic, 0)));
    return consumer;
  }

  private static Map<String, Object> config(Map<String, String> settings) {
    Map<String, Object> config = new HashMap<>(settings);
    config.put("enable.metrics.push", false);
    return config;
  }
}
