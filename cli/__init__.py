"""The commands: flags in, one call, results out."""
