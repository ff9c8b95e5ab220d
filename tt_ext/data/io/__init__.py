"""From a file, folder or hub id to rows."""
