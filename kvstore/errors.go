package kvstore

import (
	"errors"
	"net"
)

// ClassifyError maps a load error to the reason label of kvrelay_kv_blocks_bad_total:
// checksum, header, size, vanished, timeout or error.
func ClassifyError(err error) string {
	switch {
	case errors.Is(err, ErrChecksum):
		return "checksum"
	case errors.Is(err, ErrHeader):
		return "header"
	case errors.Is(err, ErrSize):
		return "size"
	case errors.Is(err, ErrVanished):
		return "vanished"
	}
	// context.DeadlineExceeded is a net.Error too.
	if netErr, ok := errors.AsType[net.Error](err); ok && netErr.Timeout() {
		return "timeout"
	}
	return "error"
}
