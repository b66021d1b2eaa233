package segment

import "hash/crc32"

// joinChecksums returns the CRC32C of two runs of bytes, one after the other,
// without reading them again. The second has size bytes.
func joinChecksums(first, second uint32, size int64) uint32 {
	// Each byte that follows multiplies the first checksum by x^8.
	const xToThe8 = 1 << (31 - 8)
	for power := uint32(xToThe8); size > 0; size, power = size>>1, multiply(power, power) {
		if size&1 == 1 {
			first = multiply(first, power)
		}
	}
	return first ^ second
}

// multiply takes polynomials modulo Castagnoli's, with x^0 in the top bit.
func multiply(a, b uint32) (product uint32) {
	for ; a != 0; a, b = a<<1, b>>1^crc32.Castagnoli*(b&1) {
		product ^= b * (a >> 31)
	}
	return product
}
