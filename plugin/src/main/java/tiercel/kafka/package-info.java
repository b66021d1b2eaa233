/**
 * Apache Kafka's {@code RemoteStorageManager} as a client of a Tiercel sidecar.
 *
 * <p>The plugin keeps no state, so a crash of the broker loses nothing here. The manager may be
 * called from any number of threads. Each stream that it returns belongs to one thread, which must
 * close it. Only {@link tiercel.kafka.TiercelRemoteStorageManager} and its settings are public.
 */
package tiercel.kafka;
