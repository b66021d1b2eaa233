package tiercel.kafka;

import com.google.protobuf.ByteString;
import com.google.protobuf.CodedInputStream;
import com.google.protobuf.UnsafeByteOperations;
import com.google.protobuf.WireFormat;
import io.grpc.MethodDescriptor;
import io.grpc.Status;
import java.io.IOException;
import java.io.InputStream;
import java.util.ArrayList;
import java.util.List;
import tiercel.v1.ReadSegmentRequest;
import tiercel.v1.ReadSegmentResponse;
import tiercel.v1.SegmentServiceGrpc;

/**
 * Parses a reply to ReadSegment with one copy of its data. gRPC's parser makes two, the second into
 * an array so large that G1 gives it regions of its own.
 */
final class ReplyParser implements MethodDescriptor.Marshaller<ReadSegmentResponse> {
  static final MethodDescriptor<ReadSegmentRequest, ReadSegmentResponse> READ_SEGMENT =
      SegmentServiceGrpc.getReadSegmentMethod().toBuilder()
          .setResponseMarshaller(new ReplyParser())
          .build();

  private static final int PIECE_BYTES = 32 << 10;
  private static final int DATA_TAG =
      ReadSegmentResponse.DATA_FIELD_NUMBER << 3 | WireFormat.WIRETYPE_LENGTH_DELIMITED;

  @Override
  public InputStream stream(ReadSegmentResponse reply) {
    return reply.toByteString().newInput();
  }

  @Override
  public ReadSegmentResponse parse(InputStream stream) {
    try {
      return parseFields(readAll(stream));
    } catch (IOException e) {
      throw Status.INTERNAL
          .withDescription("a reply is malformed")
          .withCause(e)
          .asRuntimeException();
    }
  }

  private static ByteString readAll(InputStream stream) throws IOException {
    List<ByteString> pieces = new ArrayList<>();
    for (int count = PIECE_BYTES; count == PIECE_BYTES; ) {
      byte[] piece = new byte[PIECE_BYTES];
      count = stream.readNBytes(piece, 0, PIECE_BYTES);
      pieces.add(
          count == PIECE_BYTES
              ? UnsafeByteOperations.unsafeWrap(piece)
              : ByteString.copyFrom(piece, 0, count));
    }
    // This joins them without copying.
    return ByteString.copyFrom(pieces);
  }

  private static ReadSegmentResponse parseFields(ByteString message) throws IOException {
    ReadSegmentResponse.Builder reply = ReadSegmentResponse.newBuilder();
    CodedInputStream fields = CodedInputStream.newInstance(message.newInput(), 64);
    while (!fields.isAtEnd()) {
      int start = fields.getTotalBytesRead();
      int tag = fields.readTag();
      if (tag == DATA_TAG) {
        int size = fields.readRawVarint32();
        fields.skipRawBytes(size);
        reply.setData(
            message.substring(fields.getTotalBytesRead() - size, fields.getTotalBytesRead()));
      } else {
        fields.skipField(tag);
        reply.mergeFrom(message.substring(start, fields.getTotalBytesRead()));
      }
    }
    return reply.build();
  }
}
