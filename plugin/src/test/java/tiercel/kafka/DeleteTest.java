package tiercel.kafka;

import static org.junit.jupiter.api.Assertions.assertEquals;

import io.grpc.Status;
import org.junit.jupiter.api.Test;
import tiercel.v1.GetSegmentResponse;
import tiercel.v1.RemoteLogSegmentMetadata;
import tiercel.v1.RemoteLogSegmentState;

class DeleteTest extends PluginFixture {
  private void delete() throws Exception {
    plugin.deleteLogSegmentData(segment);
  }

  private void reportState(RemoteLogSegmentState state) {
    var metadata = RemoteLogSegmentMetadata.newBuilder().setState(state);
    var reply = GetSegmentResponse.newBuilder().setMetadata(metadata).build();
    sidecar.onGet = (request, out) -> FakeSidecar.reply(out, reply);
  }

  @Test
  void namesTheSegment() throws Exception {
    delete();
    assertEquals(SEGMENT_ID.toString(), sidecar.deletes.get(0).getSegmentId().getId());
  }

  @Test
  void doesNotWaitForTheStoreOnceTheSidecarHasRecordedIt() throws Exception {
    reportState(RemoteLogSegmentState.REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_FINISHED);
    sidecar.onDelete =
        (request, out) -> {
          sidecar.stall(request, out);
          reportState(RemoteLogSegmentState.REMOTE_LOG_SEGMENT_STATE_DELETE_SEGMENT_STARTED);
        };
    delete();
    assertEquals(1, sidecar.deletes.size());
    sidecar.cancelled.acquire();
  }

  @Test
  void failsIfTheSidecarNeverRecordsIt() throws Exception {
    configure("request.timeout.ms=2000");
    reportState(RemoteLogSegmentState.REMOTE_LOG_SEGMENT_STATE_COPY_SEGMENT_FINISHED);
    sidecar.onDelete = sidecar::stall;
    assertFails("no progress for 2000 ms", this::delete);
    sidecar.cancelled.acquire();
  }

  @Test
  void aSegmentThatIsNotFoundDoesNotCountAsDeleted() {
    configure("request.timeout.ms=2000");
    sidecar.onGet = FakeSidecar.fail(Status.NOT_FOUND);
    sidecar.onDelete = sidecar::stall;
    assertFails("no progress for 2000 ms", this::delete);
  }

  @Test
  void isRefusedOnTheDefaultStore() {
    sidecar.defaultStore = true;
    assertFails("default store", this::delete);
    assertEquals(0, sidecar.deletes.size());
  }

  @Test
  void aRefusalDoesNotFailTheNextDelete() throws Exception {
    var succeed = sidecar.onDelete;
    sidecar.onDelete = FakeSidecar.fail(Status.PERMISSION_DENIED);
    assertFails("PERMISSION_DENIED", this::delete);
    sidecar.onDelete = succeed;
    delete();
  }
}
