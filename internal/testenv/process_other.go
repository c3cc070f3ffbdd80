//go:build !linux

package testenv

import "syscall"

func newKillOnParentExitAttr() *syscall.SysProcAttr { return nil }
