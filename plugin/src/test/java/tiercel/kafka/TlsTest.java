package tiercel.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;
import static org.junit.jupiter.api.Assertions.assertThrows;
import static org.junit.jupiter.api.Assertions.assertTrue;

import io.grpc.TlsServerCredentials;
import java.io.IOException;
import java.io.InputStream;
import java.io.StringWriter;
import java.math.BigInteger;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.KeyPair;
import java.security.KeyPairGenerator;
import java.time.Instant;
import java.util.Date;
import java.util.stream.Stream;
import org.apache.kafka.common.config.ConfigException;
import org.bouncycastle.asn1.x500.X500Name;
import org.bouncycastle.asn1.x509.BasicConstraints;
import org.bouncycastle.asn1.x509.Extension;
import org.bouncycastle.asn1.x509.GeneralName;
import org.bouncycastle.asn1.x509.GeneralNames;
import org.bouncycastle.cert.jcajce.JcaX509v3CertificateBuilder;
import org.bouncycastle.openssl.jcajce.JcaPEMWriter;
import org.bouncycastle.openssl.jcajce.JcaPKCS8Generator;
import org.bouncycastle.operator.jcajce.JcaContentSignerBuilder;
import org.junit.jupiter.api.BeforeEach;
import org.junit.jupiter.api.Test;
import org.junit.jupiter.params.ParameterizedTest;
import org.junit.jupiter.params.provider.CsvSource;

class TlsTest extends PluginFixture {
  private KeyPair authority;

  @BeforeEach
  void serveMutualTls() throws Exception {
    authority = KeyPairGenerator.getInstance("EC").generateKeyPair();
    Files.writeString(file("ca.crt"), certificate("ca", authority));
    issue("server", "sidecar.test", "EC", true);
    issue("client", "broker-1", "EC", true);
    sidecar.stop();
    sidecar.start(
        TlsServerCredentials.newBuilder()
            .keyManager(file("server.crt").toFile(), file("server.key").toFile())
            .trustManager(file("ca.crt").toFile())
            .clientAuth(TlsServerCredentials.ClientAuth.REQUIRE)
            .build());
  }

  private Path file(String name) {
    return dir.resolve(name);
  }

  private void configureTls(String... more) {
    var usual =
        Stream.of(
            "tls.ca.file=" + file("ca.crt"),
            "tls.cert.file=" + file("client.crt"),
            "tls.key.file=" + file("client.key"),
            "tls.server.name=sidecar.test");
    configure(Stream.concat(usual, Stream.of(more)).toArray(String[]::new));
  }

  private String nameSeen() throws Exception {
    plugin.deleteLogSegmentData(segment);
    return sidecar.clientName;
  }

  @ParameterizedTest
  @CsvSource({"EC,true", "EC,false", "RSA,true", "RSA,false", "Ed25519,true"})
  void readsEveryUsualKindOfKey(String algorithm, boolean pkcs8) throws Exception {
    issue("client", "broker-2", algorithm, pkcs8);
    configureTls();
    assertEquals("CN=broker-2", nameSeen());
  }

  @Test
  void readsOneFileWithWindowsLinesAndComments() throws Exception {
    String both =
        "\uFEFFBag Attributes\n"
            + Files.readString(file("client.key"))
            + Files.readString(file("client.crt"));
    Files.writeString(file("both.pem"), both.replace("\n", "\r\n"));
    configureTls("tls.cert.file=" + file("both.pem"), "tls.key.file=" + file("both.pem"));
    assertEquals("CN=broker-1", nameSeen());
  }

  @Test
  void checksTheSidecarsName() {
    configureTls("tls.server.name=other.test");
    assertFails("other.test", this::nameSeen);
  }

  @Test
  void trustsOnlyTheGivenAuthority() throws Exception {
    authority = KeyPairGenerator.getInstance("EC").generateKeyPair();
    Files.writeString(file("ca.crt"), certificate("ca", authority));
    configureTls();
    assertFails("SSLHandshakeException", this::nameSeen);
  }

  @Test
  void reloadsWithoutBreakingAStream() throws Throwable {
    configureTls();
    try (InputStream open = plugin.fetchLogSegment(segment, 0)) {
      issue("next", "broker-renewed", "EC", true);
      Files.write(file("client.crt"), Files.readAllBytes(file("next.crt")));
      eventually(
          () -> {
            nameSeen();
            assertTrue(brokerLog().contains("Tiercel keeps its earlier TLS files"));
          });
      assertEquals("CN=broker-1", nameSeen(), "half a rotation changes nothing");
      Files.write(file("client.key"), Files.readAllBytes(file("next.key")));
      eventually(() -> assertEquals("CN=broker-renewed", nameSeen()));
      assertEquals(SIZE, open.readAllBytes().length);
    }
  }

  @ParameterizedTest
  @CsvSource({
    "tls.key.file, server.key, does not hold the certificate's key",
    "tls.key.file, client.crt, holds no unencrypted PEM private key",
    "tls.ca.file, client.key, holds no PEM certificate"
  })
  void namesTheFileThatIsWrong(String setting, String name, String problem) {
    var e = assertThrows(ConfigException.class, () -> configureTls(setting + "=" + file(name)));
    assertContains(file(name) + " " + problem, e);
  }

  private void issue(String file, String name, String algorithm, boolean pkcs8) throws Exception {
    KeyPair keys = KeyPairGenerator.getInstance(algorithm).generateKeyPair();
    Files.writeString(file(file + ".crt"), certificate(name, keys));
    Object key = pkcs8 ? new JcaPKCS8Generator(keys.getPrivate(), null) : keys.getPrivate();
    Files.writeString(file(file + ".key"), pem(key));
  }

  private String certificate(String name, KeyPair keys) throws Exception {
    return pem(
        new JcaX509v3CertificateBuilder(
                new X500Name("CN=ca"),
                BigInteger.valueOf(System.nanoTime()).abs(),
                Date.from(Instant.now().minusSeconds(3600)),
                Date.from(Instant.now().plusSeconds(3600)),
                new X500Name("CN=" + name),
                keys.getPublic())
            .addExtension(Extension.basicConstraints, true, new BasicConstraints(keys == authority))
            .addExtension(
                Extension.subjectAlternativeName,
                false,
                new GeneralNames(new GeneralName(GeneralName.dNSName, name)))
            .build(new JcaContentSignerBuilder("SHA256withECDSA").build(authority.getPrivate())));
  }

  private static String pem(Object value) throws IOException {
    StringWriter text = new StringWriter();
    try (JcaPEMWriter writer = new JcaPEMWriter(text)) {
      writer.writeObject(value);
    }
    return text.toString();
  }
}
