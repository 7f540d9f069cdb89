"""An export on disk: its files, reading them back, and replacing a folder atomically."""
