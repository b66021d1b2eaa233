package tiercel.kafka;

import io.grpc.ChannelCredentials;
import io.grpc.InsecureChannelCredentials;
import io.grpc.TlsChannelCredentials;
import java.io.IOException;
import java.io.InputStream;
import java.nio.charset.StandardCharsets;
import java.nio.file.Files;
import java.nio.file.Path;
import java.security.GeneralSecurityException;
import java.security.KeyStore;
import java.security.cert.X509Certificate;
import javax.net.ssl.KeyManagerFactory;
import javax.net.ssl.TrustManagerFactory;

/** The content of the TLS files at one moment. A file that is not configured is null. */
record TlsFiles(Settings settings, String ca, String cert, String key) {
  private static final int MAX_FILE_BYTES = 4 << 20;

  static TlsFiles read(Settings settings) throws IOException {
    return new TlsFiles(
        settings, read(settings.caFile()), read(settings.certFile()), read(settings.keyFile()));
  }

  private static String read(Path file) throws IOException {
    if (file == null) {
      return null;
    }
    try (InputStream in = Files.newInputStream(file)) {
      byte[] content = in.readNBytes(MAX_FILE_BYTES + 1);
      if (content.length > MAX_FILE_BYTES) {
        throw new IOException(file + " is larger than " + MAX_FILE_BYTES + " bytes");
      }
      return new String(content, StandardCharsets.ISO_8859_1);
    }
  }

  ChannelCredentials credentials() throws IOException, GeneralSecurityException {
    if (!settings.tls()) {
      return InsecureChannelCredentials.create();
    }
    TlsChannelCredentials.Builder credentials = TlsChannelCredentials.newBuilder();
    if (ca != null) {
      KeyStore store = emptyStore();
      for (X509Certificate authority : Pem.certificates(settings.caFile(), ca)) {
        store.setCertificateEntry("ca" + store.size(), authority);
      }
      var trust = TrustManagerFactory.getInstance(TrustManagerFactory.getDefaultAlgorithm());
      trust.init(store);
      credentials.trustManager(trust.getTrustManagers());
    }
    if (cert != null) {
      X509Certificate[] chain = Pem.certificates(settings.certFile(), cert);
      // The store never leaves memory, but refuses a key without a password.
      char[] password = "tiercel".toCharArray();
      KeyStore store = emptyStore();
      store.setKeyEntry("broker", Pem.key(settings.keyFile(), key, chain[0]), password, chain);
      var keys = KeyManagerFactory.getInstance(KeyManagerFactory.getDefaultAlgorithm());
      keys.init(store, password);
      credentials.keyManager(keys.getKeyManagers());
    }
    return credentials.build();
  }

  private static KeyStore emptyStore() throws IOException, GeneralSecurityException {
    KeyStore store = KeyStore.getInstance(KeyStore.getDefaultType());
    store.load(null, null);
    return store;
  }

  /** Leaves out the private key. */
  @Override
  public String toString() {
    return "TLS files for " + settings.address();
  }
}
