"""Running and timing graphs during an export, in a process of their own."""
