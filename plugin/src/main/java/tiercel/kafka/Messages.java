package tiercel.kafka;

import com.google.protobuf.ByteString;
import java.nio.file.Path;
import java.util.EnumMap;
import java.util.Map;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager;
import tiercel.v1.IndexType;
import tiercel.v1.RemoteLogSegmentId;

/** Converts Kafka's types to the sidecar's messages. */
final class Messages {
  private Messages() {}

  static RemoteLogSegmentId id(RemoteLogSegmentMetadata segment) {
    var partition = segment.topicIdPartition();
    return RemoteLogSegmentId.newBuilder()
        .setTopic(partition.topic())
        .setTopicId(partition.topicId().toString())
        .setPartition(partition.partition())
        .setId(segment.remoteLogSegmentId().id().toString())
        .build();
  }

  /** Leaves out txn_idx_empty, which Kafka 3.9 lacks and the sidecar works out for itself. */
  static tiercel.v1.RemoteLogSegmentMetadata metadata(RemoteLogSegmentMetadata segment) {
    var message =
        tiercel.v1.RemoteLogSegmentMetadata.newBuilder()
            .setRemoteLogSegmentId(id(segment))
            .setStartOffset(segment.startOffset())
            .setEndOffset(segment.endOffset())
            .setMaxTimestampMs(segment.maxTimestampMs())
            .setBrokerId(segment.brokerId())
            .setEventTimestampMs(segment.eventTimestampMs())
            .putAllSegmentLeaderEpochs(segment.segmentLeaderEpochs())
            .setSegmentSizeInBytes(segment.segmentSizeInBytes());
    segment
        .customMetadata()
        .ifPresent(custom -> message.setCustomMetadata(ByteString.copyFrom(custom.value())));
    return message.build();
  }

  static IndexType indexType(RemoteStorageManager.IndexType type) {
    return switch (type) {
      case OFFSET -> IndexType.INDEX_TYPE_OFFSET;
      case TIMESTAMP -> IndexType.INDEX_TYPE_TIMESTAMP;
      case PRODUCER_SNAPSHOT -> IndexType.INDEX_TYPE_PRODUCER_SNAPSHOT;
      case TRANSACTION -> IndexType.INDEX_TYPE_TRANSACTION;
      case LEADER_EPOCH -> IndexType.INDEX_TYPE_LEADER_EPOCH;
    };
  }

  /** Returns every index but the leader epochs, which Kafka hands over in memory. */
  static Map<IndexType, Path> indexFiles(LogSegmentData data) {
    Map<IndexType, Path> files = new EnumMap<>(IndexType.class);
    files.put(IndexType.INDEX_TYPE_OFFSET, data.offsetIndex());
    files.put(IndexType.INDEX_TYPE_TIMESTAMP, data.timeIndex());
    files.put(IndexType.INDEX_TYPE_PRODUCER_SNAPSHOT, data.producerSnapshotIndex());
    data.transactionIndex().ifPresent(file -> files.put(IndexType.INDEX_TYPE_TRANSACTION, file));
    return files;
  }

  static ByteString leaderEpochs(LogSegmentData data) {
    return ByteString.copyFrom(data.leaderEpochIndex().duplicate());
  }
}
