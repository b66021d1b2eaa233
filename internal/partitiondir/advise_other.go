//go:build !linux

package partitiondir

import "os"

func adviseOnePass(*os.File) {}
