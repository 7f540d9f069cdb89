"""The CoreML provider: the nodes that it accepts, and how it rounds."""
