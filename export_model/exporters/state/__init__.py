"""Finding the state that a call changes in a module, and restoring it."""
