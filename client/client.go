// Package client sets grpc-go up for reading from a sidecar in bulk. It is
// optional: the generated clients work with gRPC's defaults too.
package client

import (
	"google.golang.org/grpc"
	"google.golang.org/grpc/encoding"
	protocodec "google.golang.org/grpc/encoding/proto"
)

const (
	windowBytes     = 8 << 20
	readBufferBytes = 256 << 10
)

// DialOptions returns options for [grpc.NewClient], to which the caller adds
// credentials. Each stream may then buffer up to 8 MiB ahead of its reader.
//
// The data of a Fetch, ReadSegment or ReadIndex reply is copied once, where gRPC
// would copy it twice. Recv gives each reply memory of its own. RecvMsg reuses
// that of the message it is given, and so overwrites that message's earlier data.
func DialOptions() []grpc.DialOption {
	return []grpc.DialOption{
		grpc.WithStaticStreamWindowSize(windowBytes),
		grpc.WithStaticConnWindowSize(windowBytes),
		grpc.WithReadBufferSize(readBufferBytes),
		grpc.WithDefaultCallOptions(grpc.ForceCodecV2(codec{encoding.GetCodecV2(protocodec.Name)})),
	}
}
