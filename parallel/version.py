"""The release, which all machines of a pool must share."""

VERSION = "0.1.0"
