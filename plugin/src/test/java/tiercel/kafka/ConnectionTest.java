package tiercel.kafka;

import static org.junit.jupiter.api.Assertions.assertArrayEquals;
import static org.junit.jupiter.api.Assertions.assertDoesNotThrow;
import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.grpc.Status;
import io.grpc.netty.NettyServerBuilder;
import io.netty.channel.MultiThreadIoEventLoopGroup;
import io.netty.channel.nio.NioIoHandler;
import io.netty.channel.socket.nio.NioServerDomainSocketChannel;
import java.io.InputStream;
import java.net.UnixDomainSocketAddress;
import org.apache.kafka.common.config.ConfigException;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;
import org.junit.jupiter.params.provider.ValueSource;

class ConnectionTest extends PluginFixture {
  @Test
  void startsBeforeTheSidecar() throws Exception {
    sidecar.stop();
    configure("request.timeout.ms=2000");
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
  void aDeleteWaitsOutARestart() throws Exception {
    var succeed = sidecar.onDelete;
    sidecar.onDelete = sidecar::stall;
    inBackground(
        () -> {
          sidecar.stalled.acquire();
          sidecar.stop();
          sidecar.onDelete = succeed;
          sidecar.start();
          return null;
        });
    plugin.deleteLogSegmentData(segment);
    assertEquals(2, sidecar.deletes.size());
    assertEquals(SEGMENT_ID.toString(), sidecar.deletes.get(1).getSegmentId().getId());
  }

  @Test
  void onlyTheFirstDeleteWaitsOutAnAbsence() {
    configure("request.timeout.ms=3000");
    sidecar.onDelete = FakeSidecar.fail(Status.UNAVAILABLE);
    assertFails("UNAVAILABLE", () -> plugin.deleteLogSegmentData(segment));
    int first = sidecar.deletes.size();
    assertFails("UNAVAILABLE", () -> plugin.deleteLogSegmentData(segment));
    int second = sidecar.deletes.size() - first;
    assertTrue(second >= 1 && second <= 5, second + " attempts, after " + first);
  }

  @Test
  void aDeleteIsRefusedOnTheDefaultStore() {
    sidecar.defaultStore = true;
    assertFails("default store", () -> plugin.deleteLogSegmentData(segment));
    assertEquals(0, sidecar.deletes.size());
  }

  @Test
  void aStalledDeleteTimesOut() throws Exception {
    configure("request.timeout.ms=2000");
    sidecar.onDelete = sidecar::stall;
    assertFails("no progress for 2000 ms", () -> plugin.deleteLogSegmentData(segment));
    sidecar.cancelled.acquire();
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
    assertContains(part, assertThrows(ConfigException.class, () -> configure(setting)));
  }
}
