"""Writing the whole ops in ops that a runtime has."""
