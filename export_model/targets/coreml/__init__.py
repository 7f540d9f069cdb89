"""The CoreML target: the passes that keep a graph in one partition on that provider."""
