import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.time.Duration;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.HashMap;
import java.util.List;
import java.util.Map;
import java.util.Optional;
import java.util.Random;
import java.util.Set;
import java.util.concurrent.Future;
import java.util.concurrent.TimeoutException;
import org.apache.kafka.clients.admin.Admin;
import org.apache.kafka.clients.admin.AlterConfigOp;
import org.apache.kafka.clients.admin.ConfigEntry;
import org.apache.kafka.clients.admin.DescribeProducersOptions;
import org.apache.kafka.clients.admin.NewPartitionReassignment;
import org.apache.kafka.clients.admin.NewTopic;
import org.apache.kafka.clients.admin.OffsetSpec;
import org.apache.kafka.clients.consumer.KafkaConsumer;
import org.apache.kafka.clients.producer.KafkaProducer;
import org.apache.kafka.clients.producer.ProducerRecord;
import org.apache.kafka.clients.producer.RecordMetadata;
import org.apache.kafka.common.ElectionType;
import org.apache.kafka.common.TopicPartition;
import org.apache.kafka.common.config.ConfigResource;
import org.apache.kafka.common.serialization.ByteArraySerializer;
import org.apache.kafka.common.serialization.ByteBufferDeserializer;

/** Kafka's admin client, producer and consumer. Every topic has one partition. */
final class Clients {
  private static final Duration TIMEOUT = Duration.ofMinutes(3);

  private final Map<String, KafkaProducer<byte[], byte[]>> openTransactions = new HashMap<>();
  private final Random random = new Random(1);
  private long produced;
  private String servers;
  private Admin admin;

  void connect(String servers) {
    if (admin != null) {
      admin.close(Duration.ZERO);
    }
    this.servers = servers;
    admin = Admin.create(config("default.api.timeout.ms", "20000", "request.timeout.ms", "20000"));
  }

  void brokers() throws Exception {
    admin.describeCluster().nodes().get().forEach(node -> System.out.println(node.id()));
  }

  /** Takes a comma list of brokers, the preferred leader first, and prints the topic's id. */
  void create(String topic, String brokers, Map<String, String> settings) throws Exception {
    var created =
        admin.createTopics(List.of(new NewTopic(topic, Map.of(0, ids(brokers))).configs(settings)));
    System.out.println(created.topicId(topic).get());
  }

  void alter(String topic, Map<String, String> settings) throws Exception {
    alter(new ConfigResource(ConfigResource.Type.TOPIC, topic), settings);
  }

  void alterBrokers(Map<String, String> settings) throws Exception {
    alter(new ConfigResource(ConfigResource.Type.BROKER, ""), settings);
  }

  private void alter(ConfigResource resource, Map<String, String> settings) throws Exception {
    List<AlterConfigOp> changes = new ArrayList<>();
    settings.forEach(
        (k, v) -> changes.add(new AlterConfigOp(new ConfigEntry(k, v), AlterConfigOp.OpType.SET)));
    admin.incrementalAlterConfigs(Map.of(resource, changes)).all().get();
  }

  void delete(String topic) throws Exception {
    admin.deleteTopics(List.of(topic)).all().get();
  }

  /** Prints the leader, or -1, and the number of replicas in sync. */
  void replicas(String topic) throws Exception {
    var state =
        admin.describeTopics(List.of(topic)).allTopicNames().get().get(topic).partitions().get(0);
    System.out.println(
        (state.leader() == null ? -1 : state.leader().id()) + " " + state.isr().size());
  }

  /** Prints the producers that one replica remembers. */
  void producers(String topic, int broker) throws Exception {
    var result =
        admin.describeProducers(
            List.of(partition(topic)), new DescribeProducersOptions().brokerId(broker));
    result.partitionResult(partition(topic)).get().activeProducers().forEach(System.out::println);
  }

  void reassign(String topic, String brokers) throws Exception {
    var target = Optional.of(new NewPartitionReassignment(ids(brokers)));
    admin.alterPartitionReassignments(Map.of(partition(topic), target)).all().get();
  }

  void electPreferred(String topic) throws Exception {
    admin.electLeaders(ElectionType.PREFERRED, Set.of(partition(topic))).partitions().get();
  }

  /** Prints the first offset, the first on the leader's disk, and the end. */
  void offsets(String topic) throws Exception {
    for (var spec :
        List.of(OffsetSpec.earliest(), OffsetSpec.earliestLocal(), OffsetSpec.latest())) {
      var result =
          admin.listOffsets(Map.of(partition(topic), spec)).partitionResult(partition(topic));
      System.out.println(result.get().offset());
    }
  }

  void seek(String topic, long timestamp) {
    try (var consumer = consumer("read_uncommitted")) {
      var found = consumer.offsetsForTimes(Map.of(partition(topic), timestamp), TIMEOUT);
      System.out.println(found.get(partition(topic)).offset());
    }
  }

  /**
   * Sends "count" records of "size" letters, and prints them. With "transaction" they join the open
   * one of that name. With "keys" there are only that many, and some values are null. "codec" and
   * "batch" set the producer's compression.type and batch.size.
   */
  void produce(String topic, Map<String, String> options) throws Exception {
    String transaction = options.get("transaction");
    var producer =
        transaction == null
            ? producer(options)
            : openTransactions.computeIfAbsent(transaction, name -> producer(options));
    long keys = Long.parseLong(options.getOrDefault("keys", "0"));
    List<ProducerRecord<byte[], byte[]>> records = new ArrayList<>();
    List<Future<RecordMetadata>> acks = new ArrayList<>();
    for (int i = Integer.parseInt(options.get("count")); i > 0; i--, produced++) {
      byte[] key =
          ("key-" + (keys > 0 ? produced % keys : produced)).getBytes(StandardCharsets.UTF_8);
      byte[] value = keys > 0 && i % 7 == 0 ? null : letters(Integer.parseInt(options.get("size")));
      var record = new ProducerRecord<>(topic, 0, System.currentTimeMillis(), key, value);
      record.headers().add("origin", key);
      records.add(record);
      acks.add(producer.send(record));
    }
    producer.flush();
    for (int i = 0; i < records.size(); i++) {
      var record = records.get(i);
      Driver.print(
          acks.get(i).get().offset(), record.timestamp(), wrap(record.key()), wrap(record.value()));
    }
    if (transaction == null) {
      producer.close();
    }
  }

  void endTransaction(String name, boolean commit) {
    try (var producer = openTransactions.remove(name)) {
      if (commit) {
        producer.commitTransaction();
      } else {
        producer.abortTransaction();
      }
    }
  }

  /** Reads to the end. Prints each record, or else the nanoseconds and the number of records. */
  void consume(String topic, String isolation, long from, boolean print) throws TimeoutException {
    TopicPartition partition = partition(topic);
    try (var consumer = consumer(isolation)) {
      consumer.assign(List.of(partition));
      consumer.seek(partition, from);
      long end = consumer.endOffsets(List.of(partition), TIMEOUT).get(partition);
      long began = System.nanoTime();
      long count = 0;
      while (consumer.position(partition, TIMEOUT) < end) {
        if (System.nanoTime() - began > TIMEOUT.toNanos()) {
          throw new TimeoutException("stuck at " + consumer.position(partition) + " of " + end);
        }
        for (var record : consumer.poll(Duration.ofMillis(200))) {
          count++;
          if (print) {
            Driver.print(record.offset(), record.timestamp(), record.key(), record.value());
          }
        }
      }
      if (!print) {
        System.out.println(System.nanoTime() - began + " " + count);
      }
    }
  }

  private KafkaProducer<byte[], byte[]> producer(Map<String, String> options) {
    var config =
        config(
            "compression.type",
            options.getOrDefault("codec", "none"),
            "linger.ms",
            "5",
            "batch.size",
            options.getOrDefault("batch", "16384"),
            "retry.backoff.ms",
            "20",
            "max.block.ms",
            "120000");
    String transaction = options.get("transaction");
    if (transaction != null) {
      config.put("transactional.id", transaction);
      config.put("transaction.timeout.ms", 600_000);
    }
    var producer =
        new KafkaProducer<>(config, new ByteArraySerializer(), new ByteArraySerializer());
    if (transaction != null) {
      producer.initTransactions();
      producer.beginTransaction();
    }
    return producer;
  }

  /** The consumer never resets its offset, so a record that Kafka cannot find is an error. */
  private KafkaConsumer<ByteBuffer, ByteBuffer> consumer(String isolation) {
    var config = config("isolation.level", isolation, "auto.offset.reset", "none");
    return new KafkaConsumer<>(config, new ByteBufferDeserializer(), new ByteBufferDeserializer());
  }

  private Map<String, Object> config(String... pairs) {
    Map<String, Object> config =
        new HashMap<>(Map.of("bootstrap.servers", servers, "enable.metrics.push", false));
    for (int i = 0; i < pairs.length; i += 2) {
      config.put(pairs[i], pairs[i + 1]);
    }
    return config;
  }

  private byte[] letters(int size) {
    byte[] value = new byte[size];
    random.nextBytes(value);
    for (int i = 0; i < size; i++) {
      value[i] = (byte) ('a' + (value[i] & 15));
    }
    return value;
  }

  private static List<Integer> ids(String brokers) {
    return Arrays.stream(brokers.split(",")).map(Integer::valueOf).toList();
  }

  private static ByteBuffer wrap(byte[] bytes) {
    return bytes == null ? null : ByteBuffer.wrap(bytes);
  }

  private static TopicPartition partition(String topic) {
    return new TopicPartition(topic, 0);
  }
}
