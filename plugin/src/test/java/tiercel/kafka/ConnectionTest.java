package tiercel.kafka;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertDoesNotThrow;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.grpc.netty.NettyServerBuilder;
import io.netty.channel.MultiThreadIoEventLoopGroup;
import io.netty.channel.nio.NioIoHandler;
import io.netty.channel.socket.nio.NioServerDomainSocketChannel;
import java.io.InputStream;
import java.net.UnixDomainSocketAddress;
import java.util.Map;
import org.apache.kafka.common.config.ConfigException;
import org.apache.kafka.common.utils.AppInfoParser;
import org.apache.kafka.server.log.remote.storage.RemoteLogSegmentMetadata;
import org.apache.kafka.server.log.remote.storage.RemoteStorageManager.IndexType;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

class ConnectionTest extends PluginFixture {
  @Test
  void startsBeforeTheSidecar() throws Exception {
    sidecar.stop();
    configure();
    assertFails(sidecar.address() + ": UNAVAILABLE", () -> plugin.deleteLogSegmentData(segment));
    sidecar.start();
    assertDoesNotThrow(() -> plugin.fetchLogSegment(segment, 0).close());
  }

  @Test
  void readsThroughAUnixSocket() throws Exception {
    sidecar.stop();
    var loop = new MultiThreadIoEventLoopGroup(1, NioIoHandler.newFactory());
    try {
      sidecar.start(
          NettyServerBuilder.forAddress(UnixDomainSocketAddress.of(dir.resolve("s")))
              .channelType(NioServerDomainSocketChannel.class)
              .bossEventLoopGroup(loop)
              .workerEventLoopGroup(loop));
      configure("address=unix://" + dir.resolve("s"));
      try (InputStream in = plugin.fetchLogSegment(segment, 0)) {
        assertArrayEquals(LOG, in.readAllBytes());
      }
      sidecar.stop();
    } finally {
      loop.shutdownGracefully();
    }
  }

  @Test
  void aLinkageErrorIsLoggedAndThrownAsAnExceptionThatKafkaHandles() {
    var incompatible =
        new RemoteLogSegmentMetadata(
            segment.remoteLogSegmentId(), 100, 199, 1234, 7, 5678, SIZE, Map.of(3, 100L)) {
          @Override
          public long startOffset() {
            throw new NoSuchMethodError("startOffset");
          }
        };
    String cause = "NoSuchMethodError: startOffset";
    assertFails(cause, () -> plugin.copyLogSegmentData(incompatible, files()));
    assertFails(cause, () -> plugin.fetchLogSegment(incompatible, 0));
    assertFails(cause, () -> plugin.fetchIndex(incompatible, IndexType.OFFSET));
    assertFails(cause, () -> plugin.deleteLogSegmentData(incompatible));
  }

  /** The compiler rejects a newer API only as long as the build uses the oldest release. */
  @Test
  void isBuiltAgainstTheOldestSupportedKafka() {
    assertTrue(AppInfoParser.getVersion().startsWith("3.9."), AppInfoParser.getVersion());
  }

  @ParameterizedTest
  @ValueSource(
      strings = {
        "address=localhost:1",
        "address= 127.0.0.1:7405 ",
        "address=[::1]:7405",
        "address=unix:/run/t.sock",
        "tls.enable=true",
        "tls.ca.file=",
        "chunk.size=4"
      })
  void accepts(String setting) {
    assertDoesNotThrow(() -> configure(setting));
  }

  @ParameterizedTest
  @CsvSource({
    "address=localhost, host:port",
    "address=7405, host:port",
    "address=:7405, host:port",
    "address=localhost:99999, host:port",
    "address=http://localhost:7405, host:port",
    "address=unix://relative, unix:///path",
    "address=, host:port",
    "shared.disk=no, shared.disk",
    "request.timeout.ms=0, at least 1",
    "copy.timeout.ms=5s, copy.timeout.ms",
    "tls.cafile=/ca.pem, tls.ca.file",
    "tls.cert.file=/c.pem, tls.key.file",
    "tls.ca.file=/absent/ca.pem, /absent/ca.pem",
  })
  void refuses(String setting, String part) {
    assertLogged(part, assertThrows(ConfigException.class, () -> configure(setting)));
  }
}
