package tiercel.kafka;

import com.google.protobuf.ByteString;
import com.google.protobuf.UnsafeByteOperations;
import io.grpc.StatusException;
import java.io.IOException;
import java.io.InputStream;
import java.nio.file.Files;
import java.nio.file.Path;
import java.util.function.Function;
import org.apache.kafka.server.log.remote.storage.LogSegmentData;
import tiercel.v1.CopySegmentRequest;
import tiercel.v1.CopySegmentResponse;
import tiercel.v1.IndexData;
import tiercel.v1.IndexType;
import tiercel.v1.RemoteLogSegmentMetadata;
import tiercel.v1.RemoteLogSegmentState;
import tiercel.v1.SegmentIndex;
import tiercel.v1.SegmentServiceGrpc;
import tiercel.v1.UploadSegmentRequest;

/** The copy of one segment. Every attempt has the same id, so the sidecar can resume it. */
final class Copy {
  private static final int FRAME_BYTES = 1 << 20;

  private final Sidecar sidecar;
  private final Settings settings;
  private final RemoteLogSegmentMetadata metadata;
  private final LogSegmentData data;
  private final Retry retry;
  private long bytesSent;

  Copy(
      Sidecar sidecar,
      Settings settings,
      String work,
      RemoteLogSegmentMetadata metadata,
      LogSegmentData data) {
    this.sidecar = sidecar;
    this.settings = settings;
    this.metadata = metadata;
    this.data = data;
    this.retry = new Retry(work, settings.copyTimeout());
  }

  /** Returns only once the segment is safe, since Kafka then deletes its own copy. */
  void run() throws StatusException, IOException, InterruptedException {
    long size = Files.size(data.logSegment());
    if (size > Integer.MAX_VALUE) {
      throw Failures.tooLarge(size);
    }
    RemoteLogSegmentMetadata stored =
        retry.run(
            () -> {
              // Every attempt checks this, because a restarted sidecar may have lost its settings.
              sidecar.refuseDefaultStore(
                  settings.copyTimeout(), "Kafka would delete the only safe copy");
              return settings.sharedDisk() ? byPath() : byUpload();
            });
    if (stored.getState() != RemoteLogSegmentState.REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_FINISHED
        || !stored.getRemoteLogSegmentId().equals(metadata.getRemoteLogSegmentId())
        || stored.getSegmentSizeInBytes() != metadata.getSegmentSizeInBytes()) {
      throw Failures.badReply("the call ended without saying that this segment is stored whole");
    }
  }

  private RemoteLogSegmentMetadata byPath() throws StatusException, InterruptedException {
    var request =
        CopySegmentRequest.newBuilder()
            .setLogPath(absolute(data.logSegment()))
            .setMetadata(metadata);
    Messages.indexFiles(data)
        .forEach(
            (type, file) ->
                request.addIndexes(
                    SegmentIndex.newBuilder().setType(type).setPath(absolute(file))));
    request.addIndexes(
        SegmentIndex.newBuilder()
            .setType(IndexType.INDEX_TYPE_LEADER_EPOCH)
            .setData(Messages.leaderEpochs(data)));
    try (var call =
        sidecar.start(SegmentServiceGrpc.getCopySegmentMethod(), settings.copyTimeout())) {
      call.sendOnly(request.build());
      var last = CopySegmentResponse.getDefaultInstance();
      long movedAt = System.nanoTime();
      for (var reply = call.receive(); reply != null; reply = call.receive()) {
        // The sidecar reports once a second, even when the copy has not advanced.
        if (reply.getBytesDone() != last.getBytesDone() || reply.hasMetadata()) {
          movedAt = System.nanoTime();
        } else if (System.nanoTime() - movedAt > settings.copyTimeout().toNanos()) {
          throw Failures.noProgress(settings.copyTimeout());
        }
        retry.reached(reply.getBytesDone());
        last = reply;
      }
      return last.getMetadata();
    }
  }

  /** Paths must be absolute, because the sidecar's working directory is not the broker's. */
  private static String absolute(Path file) {
    return file.toAbsolutePath().toString();
  }

  private RemoteLogSegmentMetadata byUpload()
      throws StatusException, IOException, InterruptedException {
    bytesSent = 0;
    try (var call =
        sidecar.start(SegmentServiceGrpc.getUploadSegmentMethod(), settings.copyTimeout())) {
      call.send(UploadSegmentRequest.newBuilder().setMetadata(metadata).build());
      for (var index : Messages.indexFiles(data).entrySet()) {
        send(call, Files.newInputStream(index.getValue()), frame -> piece(index.getKey(), frame));
      }
      send(
          call,
          Messages.leaderEpochs(data).newInput(),
          frame -> piece(IndexType.INDEX_TYPE_LEADER_EPOCH, frame));
      send(
          call,
          Files.newInputStream(data.logSegment()),
          frame -> UploadSegmentRequest.newBuilder().setData(frame).build());
      call.finishSending();
      return call.receiveOnly().getMetadata();
    }
  }

  /** Sends and closes source. An empty one is sent as one empty frame, so that it is stored. */
  private void send(
      Call<UploadSegmentRequest, ?> call,
      InputStream source,
      Function<ByteString, UploadSegmentRequest> message)
      throws StatusException, IOException, InterruptedException {
    try (source) {
      for (boolean first = true; ; first = false) {
        byte[] frame = new byte[FRAME_BYTES];
        int length = source.readNBytes(frame, 0, frame.length);
        if (length == 0 && !first
            || !call.send(message.apply(UnsafeByteOperations.unsafeWrap(frame, 0, length)))) {
          return;
        }
        bytesSent += length;
        retry.reached(bytesSent);
        if (length < frame.length) {
          return;
        }
      }
    }
  }

  private static UploadSegmentRequest piece(IndexType type, ByteString frame) {
    return UploadSegmentRequest.newBuilder()
        .setIndex(IndexData.newBuilder().setType(type).setData(frame))
        .build();
  }
}
