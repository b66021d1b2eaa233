package tiercel.kafka;

import java.net.InetSocketAddress;
import java.net.SocketAddress;
import java.net.URI;
import java.net.UnixDomainSocketAddress;
import java.nio.file.Path;
import java.time.Duration;
import java.util.Map;
import java.util.Set;
import java.util.TreeSet;
import java.util.stream.Stream;
import org.apache.kafka.common.config.ConfigDef;
import org.apache.kafka.common.config.ConfigDef.Importance;
import org.apache.kafka.common.config.ConfigDef.Range;
import org.apache.kafka.common.config.ConfigDef.Type;
import org.apache.kafka.common.config.ConfigException;
import org.slf4j.Logger;
import org.slf4j.LoggerFactory;

/** The broker's {@code rsm.config.*} settings. The paths and the server name may be null. */
record Settings(
    String address,
    SocketAddress socket,
    boolean sharedDisk,
    Duration requestTimeout,
    Duration copyTimeout,
    long readAheadBytes,
    boolean tls,
    Path caFile,
    Path certFile,
    Path keyFile,
    String serverName) {

  static final String ADDRESS = "address";
  static final String SHARED_DISK = "shared.disk";
  static final String REQUEST_TIMEOUT = "request.timeout.ms";
  static final String COPY_TIMEOUT = "copy.timeout.ms";
  static final String READ_AHEAD = "read.ahead.bytes";
  static final String TLS_ENABLE = "tls.enable";
  static final String TLS_CA = "tls.ca.file";
  static final String TLS_CERT = "tls.cert.file";
  static final String TLS_KEY = "tls.key.file";
  static final String TLS_SERVER_NAME = "tls.server.name";

  private static final Logger LOG = LoggerFactory.getLogger(Settings.class);
  private static final Set<String> ADDED_BY_KAFKA = Set.of("broker.id", "node.id", "cluster.id");
  private static final ConfigDef KEYS =
      new ConfigDef()
          .define(ADDRESS, Type.STRING, "127.0.0.1:7405", Importance.HIGH, "The sidecar.")
          .define(SHARED_DISK, Type.BOOLEAN, true, Importance.HIGH, "Copy by path.")
          .define(
              REQUEST_TIMEOUT,
              Type.INT,
              30_000,
              Range.atLeast(1),
              Importance.LOW,
              "Reads and deletes.")
          .define(COPY_TIMEOUT, Type.INT, 300_000, Range.atLeast(1), Importance.LOW, "Copies.")
          .define(
              READ_AHEAD,
              Type.LONG,
              64L << 20,
              Range.atLeast(0),
              Importance.LOW,
              "For all consumers.")
          .define(TLS_ENABLE, Type.BOOLEAN, null, Importance.MEDIUM, "Use TLS.")
          .define(TLS_CA, Type.STRING, "", Importance.MEDIUM, "Whom to trust.")
          .define(TLS_CERT, Type.STRING, "", Importance.MEDIUM, "The broker's certificate.")
          .define(TLS_KEY, Type.STRING, "", Importance.MEDIUM, "Its key.")
          .define(TLS_SERVER_NAME, Type.STRING, "", Importance.LOW, "The sidecar's name.");

  static Settings parse(Map<String, ?> given) {
    checkNames(given.keySet());
    Map<String, Object> values = KEYS.parse(given);
    Path ca = path(values, TLS_CA);
    Path cert = path(values, TLS_CERT);
    Path key = path(values, TLS_KEY);
    if ((cert == null) != (key == null)) {
      throw new ConfigException("Set both " + TLS_CERT + " and " + TLS_KEY + ", or neither");
    }
    String serverName = text(values, TLS_SERVER_NAME);
    boolean implied = Stream.of(ca, cert, serverName).anyMatch(value -> value != null);
    Boolean enable = (Boolean) values.get(TLS_ENABLE);
    if (implied && Boolean.FALSE.equals(enable)) {
      throw new ConfigException(TLS_ENABLE, false, "other tls.* settings are given");
    }
    String address = (String) values.get(ADDRESS);
    return new Settings(
        address,
        socket(address),
        (Boolean) values.get(SHARED_DISK),
        Duration.ofMillis((Integer) values.get(REQUEST_TIMEOUT)),
        Duration.ofMillis((Integer) values.get(COPY_TIMEOUT)),
        (Long) values.get(READ_AHEAD),
        implied || Boolean.TRUE.equals(enable),
        ca,
        cert,
        key,
        serverName);
  }

  private static void checkNames(Set<String> names) {
    for (String name : names) {
      if (KEYS.names().contains(name) || ADDED_BY_KAFKA.contains(name)) {
        continue;
      }
      String message = "Tiercel has no setting " + name + "; it has " + new TreeSet<>(KEYS.names());
      // Ignoring a mistyped TLS setting could send records unencrypted.
      if (name.startsWith("tls.") || name.startsWith("ssl.")) {
        throw new ConfigException(message);
      }
      LOG.warn(message);
    }
  }

  private static SocketAddress socket(String address) {
    try {
      if (address.matches("unix:(//)?/[^/].*")) {
        return UnixDomainSocketAddress.of(Path.of(address.substring("unix:".length())));
      }
      // Not URI.getHost, which refuses the underscores that container names have.
      int colon = address.lastIndexOf(':');
      int port = Integer.parseInt(address.substring(colon + 1));
      if (colon > 0 && port > 0 && address.equals(URI.create("//" + address).getAuthority())) {
        String host = address.substring(0, colon);
        if (host.startsWith("[") || !host.matches(".*[:@].*")) {
          return InetSocketAddress.createUnresolved(host, port);
        }
      }
    } catch (IllegalArgumentException e) {
      LOG.debug("Cannot parse {}", address, e);
    }
    throw new ConfigException(ADDRESS, address, "expected host:port or unix:///path");
  }

  private static String text(Map<String, Object> values, String name) {
    String value = (String) values.get(name);
    return value == null || value.isEmpty() ? null : value;
  }

  private static Path path(Map<String, Object> values, String name) {
    String value = text(values, name);
    return value == null ? null : Path.of(value);
  }
}
