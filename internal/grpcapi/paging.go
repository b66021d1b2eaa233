package grpcapi

import (
	"encoding/base64"
	"encoding/binary"
	"hash/crc32"
	"slices"
	"strings"

	"github.com/tiercel/tiercel/internal/errkind"
)

// The first byte of a token says which listing it belongs to.
const (
	segmentsToken = 's'
	logDirsToken  = 'd'
	statusToken   = 'p'

	maxTokenLength = 512
)

type pagedRequest interface {
	GetPageSize() int32
	GetPageToken() string
}

// encodeToken returns the page token for a position, or "" for no position. The token has a checksum,
// because a mistyped one would otherwise skip entries unnoticed.
func encodeToken(listing byte, position []byte) string {
	if position == nil {
		return ""
	}
	raw := append([]byte{listing}, position...)
	return base64.RawURLEncoding.EncodeToString(binary.BigEndian.AppendUint32(raw, crc32.ChecksumIEEE(raw)))
}

// parsePage returns a nil position for the first page.
func parsePage(listing byte, request pagedRequest) (size int, position []byte, err error) {
	size, token := int(request.GetPageSize()), request.GetPageToken()
	if size < 0 {
		return 0, nil, errkind.Invalid.Errorf("page_size %d: want 0 to %d", size, maxPageSize)
	}
	if size == 0 || size > maxPageSize {
		size = maxPageSize
	}
	if token == "" {
		return size, nil, nil
	}
	raw, _ := base64.RawURLEncoding.DecodeString(token[:min(len(token), maxTokenLength)])
	if len(raw) > 5 {
		position = raw[1 : len(raw)-4]
	}
	if encodeToken(listing, position) != token {
		return 0, nil, errkind.Invalid.Errorf("page_token is not one that this method returned")
	}
	return size, position, nil
}

// pageOf sorts items by key, and returns the page that a request asks for.
func pageOf[T any](listing byte, request pagedRequest, items []T, key func(T) string) (page []T, next string, err error) {
	size, from, err := parsePage(listing, request)
	if err != nil {
		return nil, "", err
	}
	items = slices.DeleteFunc(items, func(item T) bool { return key(item) < string(from) })
	slices.SortFunc(items, func(a, b T) int { return strings.Compare(key(a), key(b)) })
	if len(items) > size {
		return items[:size], encodeToken(listing, []byte(key(items[size]))), nil
	}
	return items, "", nil
}

// partitionKey sorts partitions by topic and then by number.
func partitionKey(topic string, number int32) string {
	return string(binary.BigEndian.AppendUint32([]byte(topic+"\x00"), uint32(number)))
}
