package testenv

import "syscall"

// newKillOnParentExitAttr makes the kernel kill a child process whose test crashed or timed
// out without running its cleanup.
func newKillOnParentExitAttr() *syscall.SysProcAttr {
	return &syscall.SysProcAttr{Pdeathsig: syscall.SIGKILL}
}
