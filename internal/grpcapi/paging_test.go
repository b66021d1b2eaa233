package grpcapi

import (
	"testing"

	"github.com/stretchr/testify/require"

	pb "github.com/tiercel/tiercel/proto/tiercel/v1"
)

func FuzzPageToken(f *testing.F) {
	f.Add(encodeToken(segmentsToken, []byte("position")))
	f.Add("AAAA")
	f.Fuzz(func(t *testing.T, token string) {
		_, position, err := parsePage(segmentsToken, &pb.ListSegmentsRequest{PageToken: token})
		if err == nil {
			require.Equal(t, token, encodeToken(segmentsToken, position))
		}
	})
}
