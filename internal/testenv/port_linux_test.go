package testenv

import (
	"net"
	"net/netip"
	"testing"

	"github.com/stretchr/testify/require"
	"golang.org/x/sys/unix"
)

func TestAServerCanRestartOnAReservedAddress(t *testing.T) {
	address := ReserveAddress(t)
	for range 2 {
		_, err := net.Dial("tcp", address)
		require.ErrorIs(t, err, unix.ECONNREFUSED)
		listener, err := net.Listen("tcp", address)
		require.NoError(t, err)
		client, err := net.Dial("tcp", address)
		require.NoError(t, err)
		require.NoError(t, client.Close())
		require.NoError(t, listener.Close())
	}
}

// If the 100 ports were not held, about 35 of these listeners would get one of them.
func TestAReservedPortIsGivenToNoOtherListener(t *testing.T) {
	reserved := map[netip.AddrPort]bool{}
	for range 100 {
		reserved[netip.MustParseAddrPort(ReserveAddress(t))] = true
	}
	require.Len(t, reserved, 100)
	for range 2500 {
		listener, err := net.Listen("tcp4", "127.0.0.1:0")
		require.NoError(t, err)
		require.False(t, reserved[netip.MustParseAddrPort(listener.Addr().String())])
		require.NoError(t, listener.Close())
	}
}
