package arena

import "golang.org/x/sys/unix"

// preferHugePages requests transparent huge pages, which avoid most TLB misses in matrix
// multiplication. The error is ignored, because an OS kernel without huge pages rejects the hint
// without side effects.
func preferHugePages(memory []byte) { _ = unix.Madvise(memory, unix.MADV_HUGEPAGE) }
