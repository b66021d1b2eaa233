package localog

func pourUntilKilled([]string) error { return nil }
