package tiercel.kafka;

import com.google.protobuf.ByteString;
import io.grpc.Grpc;
import io.grpc.InsecureServerCredentials;
import io.grpc.Metadata;
import io.grpc.Server;
import io.grpc.ServerCall;
import io.grpc.ServerCallHandler;
import io.grpc.ServerCredentials;
import io.grpc.ServerInterceptor;
import io.grpc.Status;
import io.grpc.netty.NettyServerBuilder;
import io.grpc.stub.ServerCallStreamObserver;
import io.grpc.stub.StreamObserver;
import io.netty.channel.socket.nio.NioChannelOption;
import java.io.IOException;
import java.net.InetSocketAddress;
import java.net.StandardProtocolFamily;
import java.net.StandardSocketOptions;
import java.nio.channels.SocketChannel;
import java.util.List;
import java.util.concurrent.CopyOnWriteArrayList;
import java.util.concurrent.Semaphore;
import java.util.function.BiConsumer;
import javax.net.ssl.SSLPeerUnverifiedException;
import javax.net.ssl.SSLSession;
import tiercel.v1.AdminServiceGrpc;
import tiercel.v1.CopySegmentRequest;
import tiercel.v1.CopySegmentResponse;
import tiercel.v1.DeleteSegmentRequest;
import tiercel.v1.DeleteSegmentResponse;
import tiercel.v1.GetSegmentRequest;
import tiercel.v1.GetSegmentResponse;
import tiercel.v1.GetStatusRequest;
import tiercel.v1.GetStatusResponse;
import tiercel.v1.ReadIndexRequest;
import tiercel.v1.ReadIndexResponse;
import tiercel.v1.ReadSegmentRequest;
import tiercel.v1.ReadSegmentResponse;
import tiercel.v1.RemoteLogSegmentMetadata;
import tiercel.v1.RemoteLogSegmentState;
import tiercel.v1.SegmentServiceGrpc;
import tiercel.v1.StoreStatus;
import tiercel.v1.UploadSegmentRequest;
import tiercel.v1.UploadSegmentResponse;

/** A sidecar on loopback. Every call succeeds until a test replaces one of its handlers. */
final class FakeSidecar implements SegmentServiceGrpc.AsyncService, AdminServiceGrpc.AsyncService {
  /** What a method does. */
  interface Handler<Q, R> extends BiConsumer<Q, StreamObserver<R>> {}

  final List<CopySegmentRequest> copies = new CopyOnWriteArrayList<>();
  final List<ReadSegmentRequest> reads = new CopyOnWriteArrayList<>();
  final List<DeleteSegmentRequest> deletes = new CopyOnWriteArrayList<>();
  final Semaphore stalled = new Semaphore(0);
  final Semaphore cancelled = new Semaphore(0);

  volatile ByteString log = ByteString.EMPTY;
  volatile long fetchMaxBytes = Long.MAX_VALUE;
  volatile boolean defaultStore;
  volatile boolean acceptsUploads = true;
  volatile String maxSegmentBytes;
  volatile String clientName;

  volatile Handler<CopySegmentRequest, CopySegmentResponse> onCopy = FakeSidecar::finishCopy;
  volatile Handler<List<UploadSegmentRequest>, UploadSegmentResponse> onUpload =
      FakeSidecar::finishUpload;
  volatile Handler<ReadSegmentRequest, ReadSegmentResponse> onRead = this::serve;
  volatile Handler<ReadIndexRequest, ReadIndexResponse> onIndex = (q, out) -> out.onCompleted();
  volatile Handler<GetSegmentRequest, GetSegmentResponse> onGet =
      (q, out) -> reply(out, GetSegmentResponse.getDefaultInstance());
  volatile Handler<DeleteSegmentRequest, DeleteSegmentResponse> onDelete =
      (q, out) -> reply(out, DeleteSegmentResponse.getDefaultInstance());

  /**
   * Bound for the whole test but never listening. While the server is stopped, connections are
   * refused and the kernel gives the port to nobody else.
   */
  private SocketChannel reservation;

  private Server server;

  void start() throws IOException {
    start(InsecureServerCredentials.create());
  }

  /** Listens on the same port every time. */
  void start(ServerCredentials credentials) throws IOException {
    if (reservation == null) {
      reservation = SocketChannel.open(StandardProtocolFamily.INET);
      reservation.setOption(StandardSocketOptions.SO_REUSEPORT, true);
      reservation.bind(new InetSocketAddress("127.0.0.1", 0));
    }
    // This option also covers a stopped server whose socket Netty has not closed yet.
    start(
        NettyServerBuilder.forAddress(reservation.getLocalAddress(), credentials)
            .withOption(NioChannelOption.of(StandardSocketOptions.SO_REUSEPORT), true));
  }

  void start(NettyServerBuilder builder) throws IOException {
    server =
        builder
            .addService(SegmentServiceGrpc.bindService(this))
            .addService(AdminServiceGrpc.bindService(this))
            .intercept(new CallerRecorder())
            .build()
            .start();
  }

  void stop() throws InterruptedException {
    server.shutdownNow().awaitTermination();
  }

  /** Stops for good, and gives up the port. */
  void close() throws IOException, InterruptedException {
    stop();
    reservation.close();
  }

  String address() {
    return "127.0.0.1:" + reservation.socket().getLocalPort();
  }

  static <R> void reply(StreamObserver<R> out, R reply) {
    out.onNext(reply);
    out.onCompleted();
  }

  static <Q, R> Handler<Q, R> fail(Status status) {
    return (request, out) -> out.onError(status.withDescription("the cause").asException());
  }

  /** Never answers. */
  void stall(Object request, StreamObserver<?> out) {
    ((ServerCallStreamObserver<?>) out).setOnCancelHandler(cancelled::release);
    stalled.release();
  }

  static RemoteLogSegmentMetadata finished(RemoteLogSegmentMetadata metadata) {
    return metadata.toBuilder()
        .setState(RemoteLogSegmentState.REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_FINISHED)
        .build();
  }

  static void finishCopy(CopySegmentRequest request, StreamObserver<CopySegmentResponse> out) {
    reply(
        out, CopySegmentResponse.newBuilder().setMetadata(finished(request.getMetadata())).build());
  }

  static void finishUpload(
      List<UploadSegmentRequest> all, StreamObserver<UploadSegmentResponse> out) {
    reply(
        out,
        UploadSegmentResponse.newBuilder().setMetadata(finished(all.get(0).getMetadata())).build());
  }

  ReadSegmentResponse.Builder frame(long from, long to) {
    return ReadSegmentResponse.newBuilder().setData(log.substring((int) from, (int) to));
  }

  void serve(ReadSegmentRequest request, StreamObserver<ReadSegmentResponse> out) {
    ((ServerCallStreamObserver<?>) out).setOnCancelHandler(() -> {});
    long at = request.getStartPosition();
    long end = Math.min(log.size(), at + Math.min(request.getLength(), fetchMaxBytes));
    for (; end - at > 1 << 20; at += 1 << 20) {
      out.onNext(frame(at, at + (1 << 20)).build());
    }
    reply(out, frame(at, end).setNextPosition(end).setSegmentSizeInBytes(log.size()).build());
  }

  @Override
  public void getStatus(GetStatusRequest request, StreamObserver<GetStatusResponse> out) {
    var store = StoreStatus.newBuilder().setUrl("file:///data/remote").setIsDefault(defaultStore);
    reply(out, GetStatusResponse.newBuilder().setStore(store).build());
  }

  @Override
  public void copySegment(CopySegmentRequest request, StreamObserver<CopySegmentResponse> out) {
    copies.add(request);
    onCopy.accept(request, out);
  }

  @Override
  public StreamObserver<UploadSegmentRequest> uploadSegment(
      StreamObserver<UploadSegmentResponse> out) {
    List<UploadSegmentRequest> all = new CopyOnWriteArrayList<>();
    if (!acceptsUploads) {
      ((ServerCallStreamObserver<?>) out).disableAutoRequest();
      onUpload.accept(all, out);
    }
    return new StreamObserver<>() {
      @Override
      public void onNext(UploadSegmentRequest request) {
        all.add(request);
      }

      @Override
      public void onError(Throwable cancellation) {}

      @Override
      public void onCompleted() {
        onUpload.accept(all, out);
      }
    };
  }

  @Override
  public void readSegment(ReadSegmentRequest request, StreamObserver<ReadSegmentResponse> out) {
    reads.add(request);
    onRead.accept(request, out);
  }

  @Override
  public void readIndex(ReadIndexRequest request, StreamObserver<ReadIndexResponse> out) {
    onIndex.accept(request, out);
  }

  @Override
  public void getSegment(GetSegmentRequest request, StreamObserver<GetSegmentResponse> out) {
    onGet.accept(request, out);
  }

  @Override
  public void deleteSegment(
      DeleteSegmentRequest request, StreamObserver<DeleteSegmentResponse> out) {
    deletes.add(request);
    onDelete.accept(request, out);
  }

  private final class CallerRecorder implements ServerInterceptor {
    @Override
    public <Q, R> ServerCall.Listener<Q> interceptCall(
        ServerCall<Q, R> call, Metadata headers, ServerCallHandler<Q, R> next) {
      maxSegmentBytes =
          headers.get(
              Metadata.Key.of("tiercel-max-segment-bytes", Metadata.ASCII_STRING_MARSHALLER));
      SSLSession session = call.getAttributes().get(Grpc.TRANSPORT_ATTR_SSL_SESSION);
      try {
        clientName = session == null ? null : session.getPeerPrincipal().getName();
      } catch (SSLPeerUnverifiedException e) {
        clientName = null;
      }
      return next.startCall(call, headers);
    }
  }
}
