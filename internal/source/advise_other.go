//go:build !linux

package source

import "os"

func adviseOnePass(*os.File) {}
