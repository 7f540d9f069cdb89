"""An export on disk: its files, reading them back, and putting a new folder in place whole."""
