import java.io.BufferedOutputStream;
import java.io.BufferedReader;
import java.io.FileDescriptor;
import java.io.FileOutputStream;
import java.io.IOException;
import java.io.InputStreamReader;
import java.io.PrintStream;
import java.nio.ByteBuffer;
import java.nio.charset.StandardCharsets;
import java.util.Arrays;
import java.util.HashMap;
import java.util.Map;
import java.util.zip.CRC32;

/**
 * Runs Kafka's own clients, log code and tools for the Go tests, in one JVM. A command is a line of
 * tab-separated words. Its output ends with "#done", or "#failed" and the cause.
 */
public final class Driver {
  private Driver() {}

  public static void main(String[] unused) throws IOException {
    var out = new BufferedOutputStream(new FileOutputStream(FileDescriptor.out));
    System.setOut(new PrintStream(out, false, StandardCharsets.UTF_8));
    var in = new BufferedReader(new InputStreamReader(System.in, StandardCharsets.UTF_8));
    Clients clients = new Clients();
    for (String line = in.readLine(); line != null; line = in.readLine()) {
      String[] words = line.split("\t");
      try {
        run(clients, words[0], Arrays.copyOfRange(words, 1, words.length));
        System.out.println("#done");
      } catch (Exception e) {
        e.printStackTrace();
        System.out.println("#failed " + e.toString().replace('\n', ' '));
      }
      System.out.flush();
    }
    Runtime.getRuntime().halt(0);
  }

  private static void run(Clients clients, String command, String[] a) throws Exception {
    switch (command) {
      case "format" -> {
        if (kafka.tools.StorageTool.execute(a, System.out) != 0) {
          throw new IOException("kafka-storage failed");
        }
      }
      case "dump-log" -> Release.dumpLog(a);
      case "write-log" -> Logs.write(a[0], a[1], Integer.parseInt(a[2]), settings(a, 3));
      case "read-log" -> Logs.read(a[0]);
      case "recover-log" -> Logs.recover(a[0]);
      case "connect" -> clients.connect(a[0]);
      case "brokers" -> clients.brokers();
      case "create" -> clients.create(a[0], a[1], settings(a, 2));
      case "alter" -> clients.alter(a[0], settings(a, 1));
      case "alter-brokers" -> clients.alterBrokers(settings(a, 0));
      case "producers" -> clients.producers(a[0], Integer.parseInt(a[1]));
      case "delete" -> clients.delete(a[0]);
      case "replicas" -> clients.replicas(a[0]);
      case "reassign" -> clients.reassign(a[0], a[1]);
      case "elect" -> clients.electPreferred(a[0]);
      case "offsets" -> clients.offsets(a[0]);
      case "seek" -> clients.seek(a[0], Long.parseLong(a[1]));
      case "produce" -> clients.produce(a[0], settings(a, 1));
      case "commit", "abort" -> clients.endTransaction(a[0], command.equals("commit"));
      case "consume" -> clients.consume(a[0], a[1], Long.parseLong(a[2]), true);
      case "replay" -> clients.consume(a[0], "read_uncommitted", 0, false);
      case "flood" -> Loads.flood(a[0], Integer.parseInt(a[1]), settings(a, 2));
      case "drain" -> Loads.drain(a[0], Integer.parseInt(a[1]), settings(a, 2));
      case "relay" -> Loads.relay(a[0], Integer.parseInt(a[1]), settings(a, 2));
      default -> throw new IllegalArgumentException("no command " + command);
    }
  }

  private static Map<String, String> settings(String[] words, int from) {
    Map<String, String> settings = new HashMap<>();
    for (int i = from; i < words.length; i++) {
      String[] pair = words[i].split("=", 2);
      settings.put(pair[0], pair[1]);
    }
    return settings;
  }

  /** Prints a record's offset and timestamp, and checksums of its key and value. */
  static void print(long offset, long timestamp, ByteBuffer key, ByteBuffer value) {
    System.out.println(offset + " " + timestamp + " " + checksum(key) + " " + checksum(value));
  }

  private static long checksum(ByteBuffer bytes) {
    if (bytes == null) {
      return -1;
    }
    CRC32 crc = new CRC32();
    crc.update(bytes);
    return crc.getValue();
  }
}
