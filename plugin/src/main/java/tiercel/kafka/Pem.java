package tiercel.kafka;

import java.io.ByteArrayInputStream;
import java.nio.ByteBuffer;
import java.nio.file.Path;
import java.security.GeneralSecurityException;
import java.security.KeyFactory;
import java.security.PrivateKey;
import java.security.PublicKey;
import java.security.Signature;
import java.security.cert.CertificateFactory;
import java.security.cert.X509Certificate;
import java.security.spec.PKCS8EncodedKeySpec;
import java.util.ArrayList;
import java.util.Arrays;
import java.util.Base64;
import java.util.List;
import java.util.regex.Matcher;
import java.util.regex.Pattern;

/** Reads the same PEM files as the sidecar. The JDK alone reads only PKCS #8 keys. */
final class Pem {
  private static final Pattern CERTIFICATE =
      Pattern.compile("-----BEGIN CERTIFICATE-----([A-Za-z0-9+/=\\s]+)-----END");
  private static final Pattern KEY =
      Pattern.compile("-----BEGIN (RSA |EC )?PRIVATE KEY-----([A-Za-z0-9+/=\\s]+)-----END");

  private Pem() {}

  static X509Certificate[] certificates(Path file, String text) throws GeneralSecurityException {
    List<X509Certificate> found = new ArrayList<>();
    try {
      CertificateFactory factory = CertificateFactory.getInstance("X.509");
      for (Matcher block = CERTIFICATE.matcher(text); block.find(); ) {
        byte[] der = Base64.getMimeDecoder().decode(block.group(1));
        found.add((X509Certificate) factory.generateCertificate(new ByteArrayInputStream(der)));
      }
    } catch (GeneralSecurityException | IllegalArgumentException e) {
      throw new GeneralSecurityException(file + " holds a damaged certificate", e);
    }
    if (found.isEmpty()) {
      throw new GeneralSecurityException(file + " holds no PEM certificate");
    }
    return found.toArray(X509Certificate[]::new);
  }

  /** Returns the certificate's key. It fails for any other, as halfway through a rotation. */
  static PrivateKey key(Path file, String text, X509Certificate certificate)
      throws GeneralSecurityException {
    Matcher block = KEY.matcher(text);
    if (!block.find()) {
      throw new GeneralSecurityException(file + " holds no unencrypted PEM private key");
    }
    String mismatch = file + " does not hold the certificate's key";
    PublicKey publicKey = certificate.getPublicKey();
    try {
      byte[] der = Base64.getMimeDecoder().decode(block.group(2));
      var pkcs8 = new PKCS8EncodedKeySpec(block.group(1) == null ? der : toPkcs8(der, publicKey));
      PrivateKey key = KeyFactory.getInstance(publicKey.getAlgorithm()).generatePrivate(pkcs8);
      if (isPair(key, publicKey)) {
        return key;
      }
    } catch (GeneralSecurityException | IllegalArgumentException e) {
      throw new GeneralSecurityException(mismatch, e);
    }
    throw new GeneralSecurityException(mismatch);
  }

  private static boolean isPair(PrivateKey key, PublicKey publicKey)
      throws GeneralSecurityException {
    Signature signature =
        Signature.getInstance(
            switch (key.getAlgorithm()) {
              case "RSA" -> "SHA256withRSA";
              case "EC" -> "SHA256withECDSA";
              default -> key.getAlgorithm();
            });
    signature.initSign(key);
    signature.update((byte) 0);
    byte[] signed = signature.sign();
    signature.initVerify(publicKey);
    signature.update((byte) 0);
    return signature.verify(signed);
  }

  /** Wraps a PKCS #1 or SEC 1 key, taking the algorithm identifier from its public key. */
  private static byte[] toPkcs8(byte[] key, PublicKey publicKey) {
    byte[] info = publicKey.getEncoded();
    int start = 2 + (info[1] < 0 ? info[1] & 0x7f : 0);
    byte[] algorithm = Arrays.copyOfRange(info, start, start + 2 + (info[start + 1] & 0x7f));
    byte[] version = {0x02, 1, 0};
    return der(0x30, version, algorithm, der(0x04, key));
  }

  private static byte[] der(int tag, byte[]... parts) {
    int length = Arrays.stream(parts).mapToInt(part -> part.length).sum();
    ByteBuffer out = ByteBuffer.allocate(4 + length).put((byte) tag);
    if (length > 0xff) {
      out.put((byte) 0x82).put((byte) (length >> 8));
    } else if (length > 0x7f) {
      out.put((byte) 0x81);
    }
    out.put((byte) length);
    Arrays.stream(parts).forEach(out::put);
    return Arrays.copyOf(out.array(), out.position());
  }
}
