"""The commands that use an export. Those that write one, or validate it, are in `cli.main`."""
