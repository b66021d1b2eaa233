package tiercel.kafka;

import io.grpc.CallOptions;
import io.grpc.ChannelCredentials;
import io.grpc.ConnectivityState;
import io.grpc.ManagedChannel;
import io.grpc.Metadata;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import io.grpc.StatusException;
import io.grpc.netty.NettyChannelBuilder;
import io.grpc.stub.MetadataUtils;
import io.netty.buffer.ByteBufAllocator;
import io.netty.buffer.PooledByteBufAllocator;
import io.netty.channel.ChannelOption;
import io.netty.channel.EventLoopGroup;
import io.netty.channel.MultiThreadIoEventLoopGroup;
import io.netty.channel.nio.NioIoHandler;
import io.netty.channel.socket.nio.NioDomainSocketChannel;
import io.netty.channel.socket.nio.NioSocketChannel;
import io.netty.util.concurrent.DefaultThreadFactory;
import java.io.IOException;
import java.net.UnixDomainSocketAddress;
import java.security.GeneralSecurityException;
import java.time.Duration;
import java.util.concurrent.TimeUnit;
import org.apache.kafka.common.config.ConfigException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;
import tiercel.v1.AdminServiceGrpc;
import tiercel.v1.GetStatusRequest;
import tiercel.v1.StoreStatus;

/**
 * The connection to the sidecar. It is opened on first use, and again when the TLS files change.
 */
final class Sidecar implements AutoCloseable {
  private static final Logger LOG = LoggerFactory.getLogger(Sidecar.class);
  private static final long TLS_CHECK_NANOS = TimeUnit.SECONDS.toNanos(1);

  /** gRPC's flow-control window: the most data that a call buffers before it is read. */
  static final int WINDOW_BYTES = 4 << 20;

  /**
   * One arena for the one I/O thread, aligned to 64 bytes. Memory from malloc starts 16 bytes into
   * a page, where the kernel's copy from a socket is seven times slower on some AMD processors.
   */
  private static final ByteBufAllocator BUFFERS =
      new PooledByteBufAllocator(true, 1, 1, 8192, 9, 256, 64, false, 64);

  private final Settings settings;
  private final EventLoopGroup loop;
  private final PausedReads paused;
  private ManagedChannel channel;
  private TlsFiles files;
  private long filesCheckedAt = System.nanoTime();
  private String lastWarning;
  private boolean closed;

  Sidecar(Settings settings) {
    this.settings = settings;
    ChannelCredentials credentials;
    try {
      files = TlsFiles.read(settings);
      credentials = files.credentials();
    } catch (IOException | GeneralSecurityException e) {
      throw new ConfigException("Tiercel cannot use its TLS files: " + e);
    }
    var threads = new DefaultThreadFactory("tiercel-io", true);
    loop = new MultiThreadIoEventLoopGroup(1, threads, NioIoHandler.newFactory());
    paused = new PausedReads(loop, settings.readAheadBytes());
    try {
      channel = open(credentials);
    } catch (IllegalArgumentException e) {
      loop.shutdownGracefully(0, 0, TimeUnit.SECONDS);
      throw new ConfigException("Tiercel cannot use its address or server name: " + e.getMessage());
    }
  }

  /** Starts a call whose every step may take up to timeout. */
  synchronized <Q, R> Call<Q, R> start(MethodDescriptor<Q, R> method, Duration timeout)
      throws StatusException {
    if (closed) {
      throw Status.FAILED_PRECONDITION.withDescription("the plugin is closed").asException();
    }
    if (settings.tls() && System.nanoTime() - filesCheckedAt > TLS_CHECK_NANOS) {
      filesCheckedAt = System.nanoTime();
      reloadTls();
    }
    // After a failure to connect, gRPC would fail calls without trying, for up to two minutes.
    if (channel.getState(false) == ConnectivityState.TRANSIENT_FAILURE) {
      channel.enterIdle();
    }
    // A connection on which a call timed out may be dead, so later calls open a new one.
    return new Call<>(channel.newCall(method, CallOptions.DEFAULT), timeout, channel::enterIdle);
  }

  /** Makes a call that has one request and one reply. */
  <Q, R> R ask(MethodDescriptor<Q, R> method, Q request, Duration timeout)
      throws StatusException, InterruptedException {
    try (Call<Q, R> call = start(method, timeout)) {
      return call.sendOnly(request).receiveOnly();
    }
  }

  /** Returns a read from the position: a new one, or one that an earlier fetch left near it. */
  SegmentFrames read(SegmentFrames.Range range, long position) {
    SegmentFrames read = paused.resume(range, position);
    return read != null ? read : new SegmentFrames(this, paused, range, position);
  }

  private void reloadTls() {
    try {
      TlsFiles now = TlsFiles.read(settings);
      if (!now.equals(files)) {
        ManagedChannel old = channel;
        channel = open(now.credentials());
        files = now;
        // Calls in flight finish on the old connection.
        old.shutdown();
        LOG.info("Tiercel reloaded its TLS files");
      }
      lastWarning = null;
    } catch (IOException | GeneralSecurityException e) {
      if (!e.toString().equals(lastWarning)) {
        lastWarning = e.toString();
        LOG.warn("Tiercel keeps its earlier TLS files: {}", lastWarning);
      }
    }
  }

  private ManagedChannel open(ChannelCredentials credentials) {
    NettyChannelBuilder builder;
    if (settings.socket() instanceof UnixDomainSocketAddress socket) {
      builder =
          NettyChannelBuilder.forAddress(socket, credentials)
              .channelType(NioDomainSocketChannel.class, UnixDomainSocketAddress.class)
              .withOption(ChannelOption.SO_KEEPALIVE, null)
              .overrideAuthority("localhost");
    } else {
      String target = "dns:///" + settings.address().replace("[", "%5B").replace("]", "%5D");
      builder =
          NettyChannelBuilder.forTarget(target, credentials).channelType(NioSocketChannel.class);
    }
    if (settings.serverName() != null) {
      builder.overrideAuthority(settings.serverName());
    }
    Metadata headers = new Metadata();
    headers.put(
        Metadata.Key.of("tiercel-max-segment-bytes", Metadata.ASCII_STRING_MARSHALLER),
        Integer.toString(Integer.MAX_VALUE));
    return builder
        .eventLoopGroup(loop)
        .withOption(ChannelOption.ALLOCATOR, BUFFERS)
        .directExecutor()
        .flowControlWindow(WINDOW_BYTES)
        .disableRetry()
        .disableServiceConfigLookUp()
        // The broker's https.proxyHost is not meant for its own sidecar.
        .proxyDetector(address -> null)
        .intercept(MetadataUtils.newAttachHeadersInterceptor(headers))
        .userAgent("tiercel-kafka")
        .build();
  }

  /** Cancels the calls in flight. It does not wait for the sidecar. */
  @Override
  public synchronized void close() {
    if (closed) {
      return;
    }
    closed = true;
    paused.close();
    channel.shutdownNow();
    try {
      channel.awaitTermination(1, TimeUnit.SECONDS);
    } catch (InterruptedException e) {
      Thread.currentThread().interrupt();
    }
    loop.shutdownGracefully(0, 5, TimeUnit.SECONDS);
  }

  /** Fails if the sidecar has no store.url. Harm says, for the message, why that matters. */
  void refuseDefaultStore(Duration timeout, String harm)
      throws StatusException, InterruptedException {
    var request = GetStatusRequest.newBuilder().setPageSize(1).build();
    var status = ask(AdminServiceGrpc.getGetStatusMethod(), request, timeout);
    if (!status.hasStore()) {
      throw Failures.badReply("the status names no store");
    }
    StoreStatus store = status.getStore();
    if (store.getIsDefault()) {
      throw Status.FAILED_PRECONDITION
          .withDescription(
              "the sidecar is on its default store, %s, and %s; set the sidecar's store.url"
                  .formatted(store.getUrl(), harm))
          .asException();
    }
  }
}
