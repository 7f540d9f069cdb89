"""The commands and their terminal output. Heavy imports wait until a command runs."""
