"""What a graph is built for, and the providers that run it. Each target has a folder."""
